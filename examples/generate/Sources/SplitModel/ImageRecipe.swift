import Foundation

/// The entry `images` of a manifest, which says how to prepare an image. docs/images.md defines each rule.
struct ImageRecipe: Decodable {
    enum Resize: String, Decodable {
        case stretch, split, fill, round
    }

    struct Grid {
        let rows: Int
        let columns: Int
        var count: Int { rows * columns }
    }

    let encoder: String
    let resize: Resize
    let longestEdge: Int?
    let minPixels: Int
    let maxPixels: Int
    let tileSize: Int
    let tokensPerTile: Int
    let marker: String
    let imageText: String
    let tileText: String
    let rowEnd: String
    let gridEnd: String
    let placeholder: String
    let placeholderId: Int
    let featureWidth: Int
    let bidirectional: Bool
    let gridPositions: Bool

    /// Whether the encoder takes all of an image's tiles in one call. Otherwise it takes one at a time.
    var takesGrid: Bool { resize == .fill || resize == .round }
    var tilesPerCall: Int { takesGrid ? maxPixels / (tileSize * tileSize) : 1 }

    /// Whether the whole image follows its tiles, shrunk to one more.
    func hasOverview(_ grid: Grid) -> Bool { resize == .split && grid.count > 1 }

    func tokenCount(_ grid: Grid) -> Int { (grid.count + (hasOverview(grid) ? 1 : 0)) * tokensPerTile }

    func grid(width: Int, height: Int) throws -> Grid {
        let grid: Grid
        switch resize {
        case .stretch: grid = Grid(rows: 1, columns: 1)
        case .split: grid = splitting(width: width, height: height)
        case .fill: grid = filling(width: width, height: height)
        case .round: grid = rounding(width: Double(width), height: Double(height))
        }
        guard !takesGrid || grid.count <= tilesPerCall else {
            throw Failure("The image is too narrow: it needs \(grid.count) tiles, and the model takes \(tilesPerCall).")
        }
        return grid
    }

    /// What replaces the marker of an image.
    func text(_ grid: Grid) -> String {
        var text = ""
        if hasOverview(grid) {
            for row in 1...grid.rows {
                let line: String = tileText.replacingOccurrences(of: "{row}", with: String(row))
                for column in 1...grid.columns {
                    text += line.replacingOccurrences(of: "{column}", with: String(column))
                }
                text += rowEnd
            }
            text += gridEnd
        }
        let tokens = String(repeating: placeholder, count: tokensPerTile * (takesGrid ? grid.count : 1))
        return (text + imageText).replacingOccurrences(of: "{tokens}", with: tokens)
    }

    private func splitting(width: Int, height: Int) -> Grid {
        func inProportion(_ width: Int, _ height: Int, longer: Int) -> (width: Int, height: Int) {
            let ratio = Double(width) / Double(height)
            return ratio >= 1 ? (longer, Int(Double(longer) / ratio)) : (Int(Double(longer) * ratio), longer)
        }
        func even(_ length: Int) -> Int { max(1, length + length % 2) }
        func tiles(_ length: Int) -> Int { max(1, (length + tileSize - 1) / tileSize) }

        let edge: Int = longestEdge ?? max(width, height)
        var size = inProportion(width, height, longer: edge)
        size = width >= height ? (edge, even(size.height)) : (even(size.width), edge)
        size = inProportion(size.width, size.height, longer: tiles(max(size.width, size.height)) * tileSize)
        return Grid(rows: tiles(size.height), columns: tiles(size.width))
    }

    private func filling(width: Int, height: Int) -> Grid {
        let scale: Double = (Double(maxPixels) / Double(width * height)).squareRoot()
        let rows = Int(scale * Double(height) / Double(tileSize))
        let columns = Int(scale * Double(width) / Double(tileSize))
        if rows == 0 { return Grid(rows: 1, columns: min(width / height, tilesPerCall)) }
        if columns == 0 { return Grid(rows: min(height / width, tilesPerCall), columns: 1) }
        return Grid(rows: rows, columns: columns)
    }

    private func rounding(width: Double, height: Double) -> Grid {
        func grid(_ tiles: (Double) -> Double) -> Grid { Grid(rows: Int(tiles(height)), columns: Int(tiles(width))) }

        let side = Double(tileSize)
        let nearest: Grid = grid { ($0 / side).rounded(.toNearestOrEven) }
        let area: Int = nearest.count * tileSize * tileSize
        if area > maxPixels {
            let shrink: Double = (width * height / Double(maxPixels)).squareRoot()
            return grid { max(1, ($0 / shrink / side).rounded(.down)) }
        }
        if area < minPixels {
            let growth: Double = (Double(minPixels) / (width * height)).squareRoot()
            return grid { ($0 * growth / side).rounded(.up) }
        }
        return nearest
    }
}
