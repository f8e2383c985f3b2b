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
    array.withUnsafeMutableBufferPointer(ofType: Float16.self) { values, _ in values.update(repeating: 0) }
    return array
}

/// Core ML may pad an output's rows. Outputs of the Neural Engine are also reported to give strides of zero.
func elementStrides(of array: MLMultiArray) -> [Int] {
    var strides: [Int] = array.strides.map { $0.intValue }
    var least = 1
    for axis in strides.indices.reversed() {
        strides[axis] = strides[axis] > 0 ? strides[axis] : least
        least = strides[axis] * array.shape[axis].intValue
    }
    return strides
}

/// The logits at one position of `[1, positions, vocabulary]`.
func scores(in logits: MLMultiArray, row: Int) -> [Float] {
    let width: Int = logits.shape[2].intValue
    let strides: [Int] = elementStrides(of: logits)
    let (start, step) = (row * strides[1], strides[2])
    let isHalf = logits.dataType == .float16
    return logits.withUnsafeBytes { (bytes: UnsafeRawBufferPointer) -> [Float] in
        (0..<width).map { (token: Int) -> Float in
            let index: Int = start + token * step
            if isHalf {
                return Float(bytes.load(fromByteOffset: index * 2, as: Float16.self))
            }
            return bytes.load(fromByteOffset: index * 4, as: Float.self)
        }
    }
}

/// Greedy at a temperature of 0. Above it, the largest logit after Gumbel noise is a draw from the softmax.
func chooseToken(from logits: [Float], temperature: Float) throws -> Int {
    var noisy = logits
    if temperature > 0 {
        for index in noisy.indices {
            let uniform = Float.random(in: Float.leastNormalMagnitude..<1)
            noisy[index] -= temperature * log(-log(uniform))
        }
    }
    guard logits.allSatisfy({ $0.isFinite }), let best = noisy.indices.max(by: { noisy[$0] < noisy[$1] }) else {
        throw Failure("The model gave NaN or infinite logits.")
    }
    return best
}
