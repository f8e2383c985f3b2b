import Foundation

public struct ChatMessage: Sendable, Equatable, Codable {
    public let role: String
    public let content: String
    /// The files of the images that come before the text.
    public let images: [Data]?

    public init(role: String, content: String, images: [Data] = []) {
        self.images = images.isEmpty ? nil : images
        self.role = role
        self.content = content
    }
}

/// A system prompt and the turns so far. The generator's cache keeps the earlier turns, so each turn feeds only its own.
public final class Conversation {
    public let system: String?
    /// The user's and the model's messages in turn. Remove the last two to ask again, or all to start anew.
    public var history: [ChatMessage] = []

    private let generator: Generator

    public init(generator: Generator, system: String? = nil) {
        self.generator = generator
        self.system = system
    }

    /// Calls `onText` with the whole reply so far. If it throws, as on cancellation, the history is unchanged.
    @discardableResult
    public func send(
        _ text: String, images: [Data] = [], maxNewTokens: Int = 256, temperature: Float = 0,
        onText: (String) -> Void = { _ in }
    ) throws -> Reply {
        var turns: [ChatMessage] = history + [ChatMessage(role: "user", content: text, images: images)]
        var prompt: [Int] = try tokens(of: turns)
        // The oldest turns go until the reply has room. The system prompt and the new message always stay.
        let room: Int = generator.context - min(generator.context / 4, maxNewTokens)
        while prompt.count > room, let next = turns.dropFirst().firstIndex(where: { $0.role == "user" }) {
            turns.removeFirst(next)
            prompt = try tokens(of: turns)
        }
        let reply = try generator.reply(
            after: prompt, maxNewTokens: maxNewTokens, temperature: temperature, onText: onText)
        history = turns + [ChatMessage(role: "assistant", content: reply.text)]
        return reply
    }

    private func tokens(of turns: [ChatMessage]) throws -> [Int] {
        guard let system else { return try generator.tokens(of: turns) }
        return try generator.tokens(of: [ChatMessage(role: "system", content: system)] + turns)
    }
}
