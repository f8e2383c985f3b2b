import CoreML
import Foundation

func integers(_ values: [Int], shape: [Int]) throws -> MLMultiArray {
    let array = try MLMultiArray(shape: shape.map { NSNumber(value: $0) }, dataType: .int32)
    for (index, value) in values.enumerated() {
        array[index] = NSNumber(value: value)
    }
    return array
}

func halfZeros(shape: [Int]) throws -> MLMultiArray {
    let array = try MLMultiArray(shape: shape.map { NSNumber(value: $0) }, dataType: .float16)
    for index in 0..<array.count {
        array[index] = NSNumber(value: 0)
    }
    return array
}

/// The best token at one position of `[1, positions, vocabulary]`.
func bestToken(in logits: MLMultiArray, row: Int) throws -> Int {
    let width: Int = logits.shape[2].intValue
    // Core ML may pad the rows. Outputs of the Neural Engine are also reported to give strides of zero.
    let step: Int = max(logits.strides[2].intValue, 1)
    let start: Int = row * max(logits.strides[1].intValue, width * step)
    let isHalf = logits.dataType == .float16
    let scores: [Float] = logits.withUnsafeBytes { (bytes: UnsafeRawBufferPointer) -> [Float] in
        (0..<width).map { (token: Int) -> Float in
            let index: Int = start + token * step
            if isHalf {
                return Float(bytes.load(fromByteOffset: index * 2, as: Float16.self))
            }
            return bytes.load(fromByteOffset: index * 4, as: Float.self)
        }
    }
    guard scores.allSatisfy({ $0.isFinite }), let best = scores.indices.max(by: { scores[$0] < scores[$1] }) else {
        throw Failure("The model gave NaN or infinite logits.")
    }
    return best
}
