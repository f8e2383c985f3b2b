import CoreML
import Foundation
import SplitModel

@main
struct Command {
    static func main() async {
        let units: [String: MLComputeUnits] = [
            "cpu-and-gpu": .cpuAndGPU, "cpu-only": .cpuOnly, "cpu-and-ne": .cpuAndNeuralEngine, "all": .all,
        ]
        let arguments = Array(CommandLine.arguments.dropFirst())
        let unitsName: String = arguments.count == 3 ? arguments[2] : "cpu-and-gpu"
        guard arguments.count == 2 || arguments.count == 3, let chosen = units[unitsName] else {
            stop("usage: generate FOLDER PROMPT [cpu-and-gpu | cpu-only | cpu-and-ne | all]", status: 2)
        }
        do {
            let generator = try await Generator(folder: URL(fileURLWithPath: arguments[0]), computeUnits: chosen)
            var shown = 0
            let reply = try generator.reply(to: arguments[1]) { (text: String) -> Void in
                // A character whose tokens have not all come decodes as U+FFFD.
                if !text.hasSuffix("\u{FFFD}") {
                    FileHandle.standardOutput.write(Data(text.utf8.dropFirst(shown)))
                    shown = text.utf8.count
                }
            }
            FileHandle.standardOutput.write(Data((reply + "\n").utf8.dropFirst(shown)))
        } catch {
            stop("error: \(error.localizedDescription)", status: 1)
        }
    }

    static func stop(_ message: String, status: Int32) -> Never {
        FileHandle.standardError.write(Data((message + "\n").utf8))
        exit(status)
    }
}
