import CoreML
import Foundation

/// The `manifest.json` that `convert --max-size` writes. Each package describes its own inputs and states.
struct Manifest: Decodable {
    struct Part: Decodable {
        let path: String
        let computeUnits: String?

        /// A package for the CPU stays there. Any other takes the app's choice, or else the manifest's.
        func units(chosen: MLComputeUnits?) -> MLComputeUnits {
            if computeUnits == "cpu-only" { return .cpuOnly }
            return chosen ?? (computeUnits == "cpu-and-ne" ? .cpuAndNeuralEngine : .cpuAndGPU)
        }
    }

    struct Usage: Decodable {
        let images: ImageRecipe?
    }

    let format: Int
    let form: Facts.Form
    let context: Int
    let lastLogits: Bool
    let canRewind: Bool?
    let stopIds: [Int]
    let tokenizer: String
    let caches: [Caches.Entry]?
    let packages: [Part]
    let usage: Usage?

    var facts: Facts {
        Facts(
            form: form, context: context, lastLogits: lastLogits, canRewind: canRewind ?? false, stopIds: stopIds,
            caches: caches ?? [])
    }

    static func read(folder: URL) throws -> Manifest {
        let data = try Data(contentsOf: folder.appendingPathComponent("manifest.json"))
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        let manifest = try decoder.decode(Manifest.self, from: data)
        guard manifest.format <= 2 else {
            throw Failure("The manifest has format \(manifest.format), and this code reads up to format 2.")
        }
        return manifest
    }
}
