import CoreML
import Foundation

/// The keys and values of a static model. The app gives them to every call, and stores the new rows that it returns.
final class Caches {
    struct Entry: Decodable {
        let input: String
        let output: String
        let slots: Int
    }

    private let entries: [Entry]
    /// By the input's name. Each is `[1, heads, slots, width]`.
    private(set) var arrays: [String: MLMultiArray] = [:]

    init(entries: [Entry], chain: Chain) throws {
        self.entries = entries
        for entry in entries {
            guard let shape = chain.shape(of: entry.input) else { throw Failure("No package takes \(entry.input).") }
            arrays[entry.input] = try halfZeros(shape: shape)
        }
    }

    /// Stores the rows of `count` real tokens, of which the first is at `position`. The padding's rows are left out.
    func store(_ outputs: [String: MLMultiArray], position: Int, count: Int) throws {
        for entry in entries {
            guard let cache = arrays[entry.input], let new = outputs[entry.output], new.dataType == .float16 else {
                throw Failure("No package gives \(entry.output) in fp16.")
            }
            let (heads, width) = (cache.shape[1].intValue, cache.shape[3].intValue)
            let from: [Int] = elementStrides(of: new)
            new.withUnsafeBufferPointer(ofType: Float16.self) { source in
                cache.withUnsafeMutableBufferPointer(ofType: Float16.self) { target, to in
                    for head in 0..<heads {
                        for row in max(0, count - entry.slots)..<count {
                            let read: Int = head * from[1] + row * from[2]
                            let write: Int = head * to[1] + (position + row) % entry.slots * to[2]
                            for column in 0..<width {
                                target[write + column * to[3]] = source[read + column * from[3]]
                            }
                        }
                    }
                }
            }
        }
    }
}
