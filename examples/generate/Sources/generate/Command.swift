import CoreML
import Foundation
import SplitModel

@main
struct Command {
    static let usage = """
        usage: generate [--image FILE]... MODEL [PROMPT | -] [cpu-and-gpu | cpu-only | cpu-and-ne | all]
        MODEL is a package or a folder of them. With - or no prompt, each line of the input is a turn of a
        conversation, whose system prompt is $SYSTEM_PROMPT. Images go with the first turn.
        """

    static func main() async {
        let units: [String: MLComputeUnits] = [
            "cpu-and-gpu": .cpuAndGPU, "cpu-only": .cpuOnly, "cpu-and-ne": .cpuAndNeuralEngine, "all": .all,
        ]
        var arguments = Array(CommandLine.arguments.dropFirst())
        var paths: [String] = []
        while let at = arguments.dropLast().firstIndex(of: "--image") {
            paths.append(arguments[at + 1])
            arguments.removeSubrange(at...(at + 1))
        }
        let chosen: MLComputeUnits? = arguments.count == 3 ? units[arguments[2]] : nil
        guard (1...2).contains(arguments.count) || chosen != nil else { stop(usage, status: 2) }
        do {
            let generator = try await load(URL(fileURLWithPath: arguments[0]), computeUnits: chosen)
            var images: [Data] = try paths.map { try Data(contentsOf: URL(fileURLWithPath: $0)) }
            if arguments.count > 1, arguments[1] != "-" {
                let printer = Printer()
                printer.finish(try generator.reply(to: arguments[1], images: images, onText: printer.show))
                return
            }
            let system: String? = ProcessInfo.processInfo.environment["SYSTEM_PROMPT"]
            let conversation = Conversation(generator: generator, system: system)
            while let line = readLine() {
                if line.isEmpty { continue }
                let printer = Printer()
                printer.finish(try conversation.send(line, images: images, onText: printer.show).text)
                images = []
            }
        } catch {
            stop("error: \(error.localizedDescription)", status: 1)
        }
    }

    static func load(_ url: URL, computeUnits: MLComputeUnits?) async throws -> Generator {
        guard ["mlpackage", "mlmodelc"].contains(url.pathExtension) else {
            return try await Generator(folder: url, computeUnits: computeUnits)
        }
        let tokenizer = url.deletingPathExtension().appendingPathExtension("tokenizer")
        return try await Generator(model: url, tokenizer: tokenizer, computeUnits: computeUnits ?? .cpuAndGPU)
    }

    static func stop(_ message: String, status: Int32) -> Never {
        FileHandle.standardError.write(Data((message + "\n").utf8))
        exit(status)
    }
}

/// Takes the whole reply so far each time, and prints what is new.
final class Printer {
    private var shown: [UInt8] = []

    func show(_ text: String) {
        // A character whose tokens have not all come decodes as U+FFFD, and the tokenizer may yet take a space back.
        if !text.hasSuffix("\u{FFFD}"), !text.hasSuffix(" ") { write(text) }
    }

    func finish(_ text: String) {
        write(text + "\n")
    }

    private func write(_ text: String) {
        let bytes: [UInt8] = Array(text.utf8)
        var same = 0
        while same < min(shown.count, bytes.count), shown[same] == bytes[same] {
            same += 1
        }
        FileHandle.standardOutput.write(Data(bytes[same...]))
        shown = bytes
    }
}
