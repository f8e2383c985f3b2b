import CoreML
import Foundation
import Tokenizers

/// Puts images among a prompt's tokens, and gives the decoder their features.
///
/// Each row of each image gets a negative token of its own, so a cache that holds one image is never taken for another.
final class ImageTokens {
    private struct Encoded {
        let grid: ImageRecipe.Grid
        /// The negated tokens of its rows.
        let numbers: Range<Int>
        let features: [Float16]
    }

    private let encoder: ImageEncoder
    private let tokenizer: any Tokenizer
    private var known: [Data: Encoded] = [:]
    private var nextNumber = 1
    private var recipe: ImageRecipe { encoder.recipe }

    init(encoder: ImageEncoder, tokenizer: any Tokenizer) {
        self.encoder = encoder
        self.tokenizer = tokenizer
    }

    /// `ids` has the chat template's marker for each file. An image that the last prompt had is not encoded again.
    func expanded(_ ids: [Int], files: [Data]) throws -> [Int] {
        known = known.filter { files.contains($0.key) }
        guard let marker = tokenizer.convertTokenToId(recipe.marker) else { throw Failure("No token marks an image.") }
        let texts = ids.split(separator: marker, omittingEmptySubsequences: false)
        guard texts.count == files.count + 1 else {
            throw Failure("The prompt marks \(texts.count - 1) images, and has \(files.count).")
        }
        var result = Array(texts[0])
        for (file, following) in zip(files, texts.dropFirst()) {
            let image: Encoded = try encoded(file)
            // Line breaks on both sides of the marker may merge with those of the image's text, as in Gemma 3.
            let before = Array(result.reversed().prefix(while: isBlank).reversed())
            let after = Array(following.prefix(while: isBlank))
            let text: String = spelled(before) + recipe.text(image.grid) + spelled(after)
            var numbers = image.numbers.makeIterator()
            result.removeLast(before.count)
            for id in tokenizer.encode(text: text, addSpecialTokens: false) {
                if id == recipe.placeholderId, let number = numbers.next() {
                    result.append(-number)
                } else {
                    result.append(id)
                }
            }
            result += following.dropFirst(after.count)
        }
        return result
    }

    /// Where a call should end that would end at `stop`. An image whose tokens see each other is never cut.
    func end(ofCallAt stop: Int, in tokens: [Int]) -> Int {
        guard recipe.bidirectional, stop < tokens.count, let place = place(of: tokens[stop]), place.row > 0 else {
            return stop
        }
        return stop - place.row + place.image.numbers.count
    }

    /// The decoder's inputs for a call with the tokens in `range`, all but its mask.
    func inputs(for tokens: [Int], in range: Range<Int>) throws -> [String: MLMultiArray] {
        let (ids, width) = (Array(tokens[range]), recipe.featureWidth)
        var features: [Float16] = []
        for id in ids {
            if let place = place(of: id) {
                features += place.image.features[(place.row * width)..<((place.row + 1) * width)]
            } else {
                features += [Float16](repeating: 0, count: width)
            }
        }
        var inputs: [String: MLMultiArray] = [:]
        inputs["inputIds"] = try integers(ids.map { $0 < 0 ? recipe.placeholderId : $0 }, shape: [1, ids.count])
        inputs["imageMask"] = try integers(ids.map { $0 < 0 ? 1 : 0 }, shape: [1, ids.count])
        inputs["imageFeatures"] = try halves(features, shape: [1, ids.count, width])
        if recipe.gridPositions {
            let values: [Int] = positions(of: tokens).flatMap { (axis: [Int]) -> [Int] in Array(axis[range]) }
            inputs["positionIds"] = try integers(values, shape: [3, 1, ids.count])
        }
        return inputs
    }

    /// Time, row and column. Text counts on in all three, from past the longer side of an image.
    private func positions(of tokens: [Int]) -> [[Int]] {
        var axes: [[Int]] = [[], [], []]
        var following = 0
        for id in tokens {
            var (row, column, advance) = (0, 0, 1)
            if let place = place(of: id) {
                let grid: ImageRecipe.Grid = place.image.grid
                (row, column) = (place.row / grid.columns, place.row % grid.columns)
                advance = place.row == place.image.numbers.count - 1 ? max(grid.rows, grid.columns) : 0
            }
            axes[0].append(following)
            axes[1].append(following + row)
            axes[2].append(following + column)
            following += advance
        }
        return axes
    }

    private func encoded(_ file: Data) throws -> Encoded {
        if let image = known[file] { return image }
        let upright = try ImageEncoder.upright(file)
        let grid: ImageRecipe.Grid = try recipe.grid(width: upright.width, height: upright.height)
        let numbers: Range<Int> = nextNumber..<(nextNumber + recipe.tokenCount(grid))
        let image = Encoded(grid: grid, numbers: numbers, features: try encoder.features(of: upright, grid: grid))
        nextNumber = numbers.upperBound
        known[file] = image
        return image
    }

    private func place(of id: Int) -> (image: Encoded, row: Int)? {
        guard id < 0, let image = known.values.first(where: { $0.numbers.contains(-id) }) else { return nil }
        return (image, -id - image.numbers.lowerBound)
    }

    private func isBlank(_ id: Int) -> Bool {
        let text: String = id < 0 ? "" : spelled([id])
        return !text.isEmpty && text.allSatisfy { $0.isNewline }
    }

    private func spelled(_ ids: [Int]) -> String {
        ids.isEmpty ? "" : tokenizer.decode(tokens: ids, skipSpecialTokens: false)
    }
}
