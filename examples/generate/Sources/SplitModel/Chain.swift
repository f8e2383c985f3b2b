import CoreML
import Foundation

/// Packages that run in a row. Each takes its inputs by name, from the app or from an earlier package.
final class Chain {
    /// For each package, its default function. That is `prefill` in a static model.
    private var models: [MLModel] = []
    /// For each package of a static model, its function `decode`.
    private var decoders: [MLModel] = []
    /// By the package's index. Its functions share one.
    private var states: [Int: MLState] = [:]
    private var temporaries: [URL] = []

    init(packages: [URL], computeUnits: [MLComputeUnits]) async throws {
        var urls: [URL] = []
        for (source, units) in zip(packages, computeUnits) {
            var compiled = source.deletingPathExtension().appendingPathExtension("mlmodelc")
            // A compiled copy beside a package may be from an earlier conversion, so it serves only in the package's place.
            if source.pathExtension == "mlpackage", FileManager.default.fileExists(atPath: source.path) {
                compiled = try await MLModel.compileModel(at: source)
                temporaries.append(compiled)
            }
            urls.append(compiled)
            let model = try await Chain.load(compiled, function: nil, computeUnits: units)
            models.append(model)
        }
        guard models.contains(where: { $0.modelDescription.inputDescriptionsByName["position"] != nil }) else { return }
        for (url, units) in zip(urls, computeUnits) {
            let model = try await Chain.load(url, function: "decode", computeUnits: units)
            decoders.append(model)
        }
    }

    deinit {
        for url in temporaries {
            try? FileManager.default.removeItem(at: url)
        }
    }

    var metadata: [String: String] {
        (models.first?.modelDescription.metadata[.creatorDefinedKey] as? [String: String]) ?? [:]
    }

    /// How many tokens a fixed-length model takes, or a static one's `prefill`.
    var tokenCount: Int { shape(of: "inputIds")?.last ?? 1 }

    /// The shape of an input of the default functions.
    func shape(of name: String) -> [Int]? {
        let inputs = models.compactMap { $0.modelDescription.inputDescriptionsByName[name] }
        return inputs.first?.multiArrayConstraint?.shape.map { $0.intValue }
    }

    /// The inputs, with the outputs of all the packages.
    func run(inputs: [String: MLMultiArray], decodes: Bool) throws -> [String: MLMultiArray] {
        var values = inputs
        for (index, model) in (decodes ? decoders : models).enumerated() {
            var features: [String: Any] = [:]
            // States are left out by their type, in case Core ML lists them among the inputs.
            for (name, input) in model.modelDescription.inputDescriptionsByName where input.type == .multiArray {
                guard let array = values[name] else {
                    throw Failure("Package \(index + 1) takes \(name), which nothing gives.")
                }
                features[name] = MLFeatureValue(multiArray: array)
            }
            let provider = try MLDictionaryFeatureProvider(dictionary: features)
            let results: any MLFeatureProvider
            if model.modelDescription.stateDescriptionsByName.isEmpty {
                results = try model.prediction(from: provider)
            } else {
                let state: MLState = states[index] ?? model.makeState()
                states[index] = state
                results = try model.prediction(from: provider, using: state)
            }
            for name in results.featureNames {
                values[name] = results.featureValue(for: name)?.multiArrayValue
            }
        }
        return values
    }

    private static func load(_ url: URL, function: String?, computeUnits: MLComputeUnits) async throws -> MLModel {
        let configuration = MLModelConfiguration()
        configuration.computeUnits = computeUnits
        configuration.functionName = function
        return try await MLModel.load(contentsOf: url, configuration: configuration)
    }
}
