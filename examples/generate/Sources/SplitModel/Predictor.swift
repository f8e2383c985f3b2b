import CoreML
import Foundation

/// Gives the logits after a growing or changing list of tokens, and feeds only those that the cache does not hold yet.
final class Predictor {
    /// A stateful model takes a prompt this many tokens at a time, which bounds the memory of attention and logits.
    private static let chunk = 256

    let facts: Facts
    /// Nil unless the model was converted with --images.
    let images: ImageTokens?
    private let chain: Chain
    private let caches: Caches
    private var cached: [Int] = []

    init(chain: Chain, facts: Facts, images: ImageTokens? = nil) throws {
        self.images = images
        self.chain = chain
        self.facts = facts
        caches = try Caches(entries: facts.caches, chain: chain)
    }

    func logits(after tokens: [Int]) throws -> [Float] {
        var position: Int = reusable(of: tokens)
        // If a call throws, only this much of the states can be trusted.
        cached = facts.canRewind ? Array(tokens[..<position]) : []
        let most: Int = facts.form == .stateful ? Predictor.chunk : chain.tokenCount
        var result: [Float] = []
        while position < tokens.count {
            let stop: Int = min(position + most, tokens.count)
            let range: Range<Int> = position..<(images?.end(ofCallAt: stop, in: tokens) ?? stop)
            let ids = Array(tokens[range])
            // Without a pool, the arrays of every call could stay in memory until the reply ends.
            result = try autoreleasepool { () throws -> [Float] in
                let more: [String: MLMultiArray] = try images?.inputs(for: tokens, in: range) ?? [:]
                return try scores(in: predict(ids, at: position, with: more), row: facts.lastLogits ? 0 : ids.count - 1)
            }
            position += ids.count
        }
        cached = tokens
        return result
    }

    /// How many of the first tokens need not be fed again. The last one always is, for its logits.
    private func reusable(of tokens: [Int]) -> Int {
        if facts.form == .fixed { return 0 }
        var shared = 0
        while shared < min(cached.count, tokens.count - 1), cached[shared] == tokens[shared] {
            shared += 1
        }
        // Neither a recurrent state nor a ring can go back, so the text starts again from position 0.
        return facts.canRewind || shared == cached.count ? shared : 0
    }

    private func predict(_ ids: [Int], at position: Int, with more: [String: MLMultiArray]) throws -> MLMultiArray {
        let decodes: Bool = facts.form == .static && ids.count == 1
        let length: Int = facts.form == .stateful || decodes ? ids.count : chain.tokenCount
        var inputs: [String: MLMultiArray] = caches.arrays
        switch facts.form {
        case .stateful:
            // The package reads only the mask's shape, and builds its own masks.
            inputs["causalMask"] = try halfZeros(shape: [1, 1, 1, position + ids.count + 1])
        case .static:
            inputs["position"] = try integers([position], shape: [1])
            inputs["tokenCount"] = try integers([ids.count], shape: [1])
        case .fixed:
            let mask: [Int] = (0..<length).map { $0 < ids.count ? 1 : 0 }
            inputs["attentionMask"] = try integers(mask, shape: [1, length])
        }
        let padding = [Int](repeating: 0, count: length - ids.count)
        inputs["inputIds"] = try integers(ids + padding, shape: [1, length])
        let outputs = try chain.run(inputs: inputs.merging(more) { $1 }, decodes: decodes)
        try caches.store(outputs, position: position, count: ids.count)
        guard let logits = outputs["logits"] else { throw Failure("No package gives logits.") }
        return logits
    }
}
