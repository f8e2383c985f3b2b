import CoreML
import Foundation
import Tokenizers

/// Generates text greedily from a folder of packages. It holds one cache, so let a reply end before the next starts.
public final class Generator {
    /// A stateful model takes a prompt this many tokens at a time, which bounds the memory of attention and logits.
    private static let chunk = 256

    private let manifest: Manifest
    private let tokenizer: any Tokenizer
    private let chain: Chain

    public init(folder: URL, computeUnits: MLComputeUnits = .cpuAndGPU) async throws {
        let manifest = try Manifest.read(folder: folder)
        self.manifest = manifest
        self.tokenizer = try await AutoTokenizer.from(modelFolder: folder.appendingPathComponent(manifest.tokenizer))
        self.chain = try await Chain(manifest: manifest, folder: folder, computeUnits: computeUnits)
    }

    /// Calls `onText` with the whole reply so far, since one character can span several tokens.
    @discardableResult
    public func reply(
        to prompt: String, maxNewTokens: Int = 256, onText: (String) -> Void = { _ in }
    ) throws -> String {
        var tokens: [Int]
        if tokenizer.hasChatTemplate {
            tokens = try tokenizer.applyChatTemplate(messages: [["role": "user", "content": prompt]])
        } else {
            tokens = tokenizer.encode(text: prompt)
        }
        let promptLength = tokens.count
        guard promptLength > 0, promptLength <= manifest.context else {
            throw Failure("The prompt has \(promptLength) tokens, and the model takes 1 to \(manifest.context).")
        }

        chain.reset()
        var cached = 0
        var text = ""
        while tokens.count <= manifest.context, tokens.count - promptLength < maxNewTokens {
            try Task.checkCancellation()
            // Without a pool, the arrays of every call could stay in memory until the reply ends.
            let next: Int = try autoreleasepool { try nextToken(after: tokens, cached: cached) }
            if manifest.stopIds.contains(next) { break }
            cached = tokens.count
            tokens.append(next)
            text = tokenizer.decode(tokens: Array(tokens[promptLength...]), skipSpecialTokens: true)
            onText(text)
        }
        return text
    }

    /// The first `cached` tokens are in the caches already.
    private func nextToken(after tokens: [Int], cached: Int) throws -> Int {
        var most = Generator.chunk
        var position = cached
        if manifest.form == .static {
            most = try manifest.tokenCount(of: "prefill")
        } else if manifest.form == .fixed {
            most = manifest.context
            position = 0
        }
        while tokens.count - position > most {
            let ids = Array(tokens[position..<(position + most)])
            try autoreleasepool { _ = try logits(for: ids, at: position) }
            position += most
        }
        let rest = Array(tokens[position...])
        let scores = try logits(for: rest, at: position)
        return try bestToken(in: scores, row: manifest.lastLogits ? 0 : rest.count - 1)
    }

    private func logits(for ids: [Int], at position: Int) throws -> MLMultiArray {
        var function = "main"
        var length = ids.count
        var inputs: [String: MLMultiArray] = [:]
        switch manifest.form {
        case .stateful:
            // The package reads only the mask's width, and builds its own masks.
            inputs["causalMask"] = try halfZeros(shape: [1, 1, 1, position + ids.count + 1])
        case .static:
            function = ids.count == 1 ? "decode" : "prefill"
            length = try manifest.tokenCount(of: function)
            inputs["position"] = try integers([position], shape: [1])
            inputs["tokenCount"] = try integers([ids.count], shape: [1])
        case .fixed:
            length = manifest.context
            let mask: [Int] = (0..<length).map { $0 < ids.count ? 1 : 0 }
            inputs["attentionMask"] = try integers(mask, shape: [1, length])
        }
        let padding = [Int](repeating: 0, count: length - ids.count)
        inputs["inputIds"] = try integers(ids + padding, shape: [1, length])
        return try chain.logits(function: function, inputs: inputs)
    }
}
