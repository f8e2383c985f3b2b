import CoreML
import Foundation

/// The manifest's packages, run in a row. Each takes its inputs by name, from the app or from an earlier package.
final class Chain {
    private let parts: [Manifest.Part]
    /// For each package, a model for each of its functions.
    private var models: [[String: MLModel]] = []
    /// By the package's index. Its functions share one.
    private var states: [Int: MLState] = [:]
    private var temporaries: [URL] = []

    init(manifest: Manifest, folder: URL, computeUnits: MLComputeUnits) async throws {
        parts = manifest.packages
        for part in parts {
            let source = folder.appendingPathComponent(part.path)
            var compiled = source.deletingPathExtension().appendingPathExtension("mlmodelc")
            if !FileManager.default.fileExists(atPath: compiled.path) {
                compiled = try await MLModel.compileModel(at: source)
                temporaries.append(compiled)
            }
            var functions: [String: MLModel] = [:]
            for name in part.functions.keys {
                let configuration = MLModelConfiguration()
                configuration.computeUnits = computeUnits
                if manifest.form == .static {
                    configuration.functionName = name
                }
                functions[name] = try await MLModel.load(contentsOf: compiled, configuration: configuration)
            }
            models.append(functions)
        }
    }

    deinit {
        for url in temporaries {
            try? FileManager.default.removeItem(at: url)
        }
    }

    /// Empties the caches.
    func reset() {
        states.removeAll()
    }

    func logits(function: String, inputs: [String: MLMultiArray]) throws -> MLMultiArray {
        var values = inputs
        for (index, part) in parts.enumerated() {
            guard let signature = part.functions[function], let model = models[index][function] else {
                throw Failure("\(part.path) has no function \(function).")
            }
            var features: [String: Any] = [:]
            for input in signature.inputs {
                guard let array = values[input.name] else {
                    throw Failure("\(part.path) takes \(input.name), which nothing gives.")
                }
                features[input.name] = MLFeatureValue(multiArray: array)
            }
            let provider = try MLDictionaryFeatureProvider(dictionary: features)
            let results: any MLFeatureProvider
            if signature.states.isEmpty {
                results = try model.prediction(from: provider)
            } else {
                let state: MLState = states[index] ?? model.makeState()
                states[index] = state
                results = try model.prediction(from: provider, using: state)
            }
            for output in signature.outputs {
                values[output.name] = results.featureValue(for: output.name)?.multiArrayValue
            }
        }
        guard let result = values["logits"] else { throw Failure("No package gives logits.") }
        return result
    }
}
