import CoreML
import Foundation
import Tokenizers

public struct Reply: Sendable {
    public enum Ending: Sendable {
        case endToken, tokenLimit, contextFull
    }

    public let text: String
    public let ending: Ending
}

/// Generates text from a package or a folder of them. It holds one cache, so let a reply end before the next starts.
public final class Generator {
    private let tokenizer: any Tokenizer
    private let predictor: Predictor

    /// The most tokens that the model holds.
    public var context: Int { predictor.facts.context }

    /// A folder that `convert --max-size` wrote. Without `computeUnits`, each package gets those in the manifest.
    public convenience init(folder: URL, computeUnits: MLComputeUnits? = nil) async throws {
        let manifest = try Manifest.read(folder: folder)
        let tokenizer = try await Generator.loadTokenizer(from: folder.appendingPathComponent(manifest.tokenizer))
        let packages: [URL] = manifest.packages.map { folder.appendingPathComponent($0.path) }
        let units: [MLComputeUnits] = manifest.packages.map { $0.units(chosen: computeUnits) }
        let chain = try await Chain(packages: packages, computeUnits: units)
        var images: ImageTokens?
        if let recipe = manifest.usage?.images {
            let encoder = try await ImageEncoder(
                folder: folder, recipe: recipe, computeUnits: computeUnits ?? .cpuAndGPU)
            images = ImageTokens(encoder: encoder, tokenizer: tokenizer)
        }
        self.init(tokenizer: tokenizer, predictor: try Predictor(chain: chain, facts: manifest.facts, images: images))
    }

    /// One `.mlpackage` or `.mlmodelc`, and its `.tokenizer` folder.
    public convenience init(model: URL, tokenizer folder: URL, computeUnits: MLComputeUnits = .cpuAndGPU) async throws {
        let tokenizer = try await Generator.loadTokenizer(from: folder)
        let chain = try await Chain(packages: [model], computeUnits: [computeUnits])
        let facts = try Facts.read(metadata: chain.metadata)
        self.init(tokenizer: tokenizer, predictor: try Predictor(chain: chain, facts: facts))
    }

    private init(tokenizer: any Tokenizer, predictor: Predictor) {
        self.tokenizer = tokenizer
        self.predictor = predictor
    }

    /// The greedy reply to one message, or the text's continuation if the model has no chat template.
    @discardableResult
    public func reply(
        to prompt: String, images: [Data] = [], maxNewTokens: Int = 256, onText: (String) -> Void = { _ in }
    ) throws -> String {
        let ids: [Int]
        if tokenizer.hasChatTemplate || !images.isEmpty {
            ids = try tokens(of: [ChatMessage(role: "user", content: prompt, images: images)])
        } else {
            ids = tokenizer.encode(text: prompt)
        }
        return try reply(after: ids, maxNewTokens: maxNewTokens, temperature: 0, onText: onText).text
    }

    func tokens(of messages: [ChatMessage]) throws -> [Int] {
        let entries: [Message] = messages.map { (message: ChatMessage) -> Message in
            guard predictor.images != nil else { return ["role": message.role, "content": message.content] }
            // The template of a model that sees images takes each message as a list of parts.
            let shown = [[String: String]](repeating: ["type": "image"], count: message.images?.count ?? 0)
            let parts: [[String: String]] = shown + [["type": "text", "text": message.content]]
            return ["role": message.role, "content": parts]
        }
        let ids: [Int] = try tokenizer.applyChatTemplate(messages: entries)
        let files: [Data] = messages.flatMap { $0.images ?? [] }
        if files.isEmpty { return ids }
        guard let images = predictor.images else { throw Failure("The model was converted without --images.") }
        return try images.expanded(ids, files: files)
    }

    /// Calls `onText` with the whole reply so far, since one character can span several tokens.
    func reply(after prompt: [Int], maxNewTokens: Int, temperature: Float, onText: (String) -> Void) throws -> Reply {
        guard !prompt.isEmpty, prompt.count <= context else {
            throw Failure("The prompt has \(prompt.count) tokens, and the model takes 1 to \(context).")
        }
        var ids = prompt
        var text = ""
        while ids.count - prompt.count < maxNewTokens {
            guard ids.count <= context else { return Reply(text: text, ending: .contextFull) }
            try Task.checkCancellation()
            let next: Int = try chooseToken(from: predictor.logits(after: ids), temperature: temperature)
            if predictor.facts.stopIds.contains(next) { return Reply(text: text, ending: .endToken) }
            ids.append(next)
            text = decode(Array(ids[prompt.count...]))
            onText(text)
        }
        return Reply(text: text, ending: .tokenLimit)
    }

    /// Added tokens are kept, because a fine-tune may answer with them.
    private func decode(_ ids: [Int]) -> String {
        // swift-transformers drops byte tokens at the end of a text, so an end token is put after them and cut off.
        guard let stop = predictor.facts.stopIds.first else {
            return tokenizer.decode(tokens: ids, skipSpecialTokens: false)
        }
        let tail: [UInt8] = Array(tokenizer.decode(tokens: [stop], skipSpecialTokens: false).utf8)
        let whole: [UInt8] = Array(tokenizer.decode(tokens: ids + [stop], skipSpecialTokens: false).utf8)
        return String(decoding: whole.dropLast(tail.count), as: UTF8.self)
    }

    /// swift-transformers knows tokenizers by their class. One that it does not know works if it is plain BPE.
    private static func loadTokenizer(from folder: URL) async throws -> any Tokenizer {
        struct File: Decodable {
            struct Model: Decodable { let type: String? }
            let model: Model
        }
        do {
            return try await AutoTokenizer.from(modelFolder: folder)
        } catch TokenizerError.unsupportedTokenizer(let name) {
            let data = try Data(contentsOf: folder.appendingPathComponent("tokenizer.json"))
            let kind: String? = try JSONDecoder().decode(File.self, from: data).model.type
            guard kind == "BPE" else { throw Failure("swift-transformers cannot run \(name), which is not BPE.") }
            return try await AutoTokenizer.from(modelFolder: folder, strict: false)
        }
    }
}
