import Foundation

/// The `manifest.json` that `convert --max-size` writes.
struct Manifest: Decodable {
    enum Form: String, Decodable {
        case fixed, stateful, `static`
    }

    struct Part: Decodable {
        let path: String
        let functions: [String: Signature]
    }

    struct Signature: Decodable {
        let inputs: [Feature]
        let outputs: [Feature]
        let states: [Feature]
    }

    struct Feature: Decodable {
        let name: String
        let shape: [Size]?
    }

    /// A number, or the least and the greatest.
    struct Size: Decodable {
        let most: Int

        init(from decoder: any Swift.Decoder) throws {
            let container = try decoder.singleValueContainer()
            if let range = try? container.decode([Int].self), let last = range.last {
                most = last
            } else {
                most = try container.decode(Int.self)
            }
        }
    }

    let format: Int
    let form: Form
    let context: Int
    let lastLogits: Bool
    let stopIds: [Int]
    let tokenizer: String
    let packages: [Part]

    static func read(folder: URL) throws -> Manifest {
        let data = try Data(contentsOf: folder.appendingPathComponent("manifest.json"))
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        let manifest = try decoder.decode(Manifest.self, from: data)
        guard manifest.format == 1 else {
            throw Failure("The manifest has format \(manifest.format), and this code reads format 1.")
        }
        return manifest
    }

    /// The most tokens that a function takes in one call.
    func tokenCount(of function: String) throws -> Int {
        for part in packages {
            let inputs: [Feature] = part.functions[function]?.inputs ?? []
            if let ids = inputs.first(where: { $0.name == "inputIds" }), let size = ids.shape?.last {
                return size.most
            }
        }
        throw Failure("The manifest has no function \(function) that takes inputIds.")
    }
}
