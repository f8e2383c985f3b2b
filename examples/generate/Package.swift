// swift-tools-version: 5.9

import PackageDescription

let package = Package(
    name: "SplitModel",
    platforms: [.iOS("18.0"), .macOS("15.0")],
    products: [
        .library(name: "SplitModel", targets: ["SplitModel"]),
        .executable(name: "generate", targets: ["generate"]),
    ],
    dependencies: [
        .package(url: "https://github.com/huggingface/swift-transformers", from: "1.3.3")
    ],
    targets: [
        .target(name: "SplitModel", dependencies: [.product(name: "Tokenizers", package: "swift-transformers")]),
        .executableTarget(name: "generate", dependencies: ["SplitModel"]),
    ]
)
