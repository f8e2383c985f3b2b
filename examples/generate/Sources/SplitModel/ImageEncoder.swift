import CoreGraphics
import CoreML
import Foundation
import ImageIO

/// Turns an image's file into a row of features for each of its tokens.
final class ImageEncoder {
    let recipe: ImageRecipe
    private let chain: Chain

    init(folder: URL, recipe: ImageRecipe, computeUnits: MLComputeUnits) async throws {
        self.recipe = recipe
        let url: URL = folder.appendingPathComponent(recipe.encoder)
        var packages: [URL] = [url]
        // With --max-size the encoder is itself a folder of packages.
        if url.pathExtension != "mlpackage" {
            packages = try Manifest.read(folder: url).packages.map { url.appendingPathComponent($0.path) }
        }
        chain = try await Chain(packages: packages, computeUnits: packages.map { _ in computeUnits })
    }

    /// Any format that ImageIO reads, turned as its EXIF says.
    static func upright(_ file: Data) throws -> CGImage {
        let options: [CFString: Any] = [
            kCGImageSourceCreateThumbnailFromImageAlways: true, kCGImageSourceCreateThumbnailWithTransform: true,
        ]
        guard let source = CGImageSourceCreateWithData(file as CFData, nil),
            let image = CGImageSourceCreateThumbnailAtIndex(source, 0, options as CFDictionary)
        else { throw Failure("The image cannot be read.") }
        return image
    }

    /// The rows one after another.
    func features(of image: CGImage, grid: ImageRecipe.Grid) throws -> [Float16] {
        var tiles: [[Float16]] = try cut(image, into: grid)
        if recipe.hasOverview(grid) {
            tiles += try cut(image, into: ImageRecipe.Grid(rows: 1, columns: 1))
        }
        let calls: [[Float16]] = recipe.takesGrid ? [Array(tiles.joined())] : tiles
        var features: [Float16] = []
        for values in calls {
            features += try autoreleasepool { () throws -> [Float16] in try run(values, grid: grid) }
        }
        return Array(features.prefix(recipe.tokenCount(grid) * recipe.featureWidth))
    }

    private func run(_ values: [Float16], grid: ImageRecipe.Grid) throws -> [Float16] {
        let pixels = try halves(values, shape: [recipe.tilesPerCall, recipe.tileSize, recipe.tileSize, 3])
        let inputs = ["pixels": pixels, "grid": try integers([grid.rows, grid.columns], shape: [2])]
        guard let result = try chain.run(inputs: inputs, decodes: false)["imageFeatures"] else {
            throw Failure("The image encoder gives no features.")
        }
        return (0..<result.shape[1].intValue).flatMap { (row: Int) -> [Float16] in
            scores(in: result, row: row).map { Float16($0) }
        }
    }

    /// The tiles row by row, each as `[height, width, RGB]` from 0 to 255. What is transparent becomes white.
    private func cut(_ image: CGImage, into grid: ImageRecipe.Grid) throws -> [[Float16]] {
        let side: Int = recipe.tileSize
        let frame = CGRect(x: 0, y: 0, width: grid.columns * side, height: grid.rows * side)
        guard let space = CGColorSpace(name: CGColorSpace.sRGB),
            let context = CGContext(
                data: nil, width: grid.columns * side, height: grid.rows * side, bitsPerComponent: 8, bytesPerRow: 0,
                space: space, bitmapInfo: CGImageAlphaInfo.noneSkipLast.rawValue),
            let bytes = context.data?.assumingMemoryBound(to: UInt8.self)
        else { throw Failure("There is no memory to resize the image.") }
        context.setFillColor(red: 1, green: 1, blue: 1, alpha: 1)
        context.fill(frame)
        context.interpolationQuality = .high
        context.draw(image, in: frame)
        // The first row in memory is the top of the image.
        return (0..<grid.count).map { (tile: Int) -> [Float16] in
            let (top, left) = (tile / grid.columns * side, tile % grid.columns * side)
            var values: [Float16] = []
            for y in top..<(top + side) {
                let line: Int = y * context.bytesPerRow
                for x in left..<(left + side) {
                    for channel in 0..<3 { values.append(Float16(bytes[line + x * 4 + channel])) }
                }
            }
            return values
        }
    }
}

/// An array that begins with `values`, and has zeros after them.
func halves(_ values: [Float16], shape: [Int]) throws -> MLMultiArray {
    let array = try halfZeros(shape: shape)
    array.withUnsafeMutableBufferPointer(ofType: Float16.self) { target, _ in
        for (index, value) in values.enumerated() { target[index] = value }
    }
    return array
}
