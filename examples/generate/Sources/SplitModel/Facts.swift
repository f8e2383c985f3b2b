import CoreML
import Foundation

/// What a caller must know about a model. A folder has it in its manifest, and a package in its metadata.
struct Facts {
    enum Form: String, Decodable {
        case fixed, stateful, `static`
    }

    let form: Form
    let context: Int
    let lastLogits: Bool
    /// Whether a call may go back to an earlier position. Older packages do not say, and are taken not to.
    let canRewind: Bool
    let stopIds: [Int]
    /// The caches that the app holds. A model with states has none.
    let caches: [Caches.Entry]

    static func read(metadata: [String: String]) throws -> Facts {
        guard let context = metadata["coreml-convert.context"].flatMap({ Int($0) }),
            let stopIds = metadata["coreml-convert.stop_ids"],
            let json = metadata["coreml-convert.settings"],
            let settings = try JSONSerialization.jsonObject(with: Data(json.utf8)) as? [String: Any]
        else { throw Failure("The model was not made by coreml-convert.") }
        let caches: String = metadata["coreml-convert.caches"] ?? "[]"
        var form = Form.stateful
        if (settings["static"] as? Bool) == true {
            form = .static
        } else if (settings["length"] as? Int) != nil {
            form = .fixed
        }
        return Facts(
            form: form,
            context: context,
            lastLogits: (settings["last_logits"] as? Bool) == true,
            canRewind: metadata["coreml-convert.can_rewind"] == "true",
            stopIds: stopIds.split(separator: ",").compactMap { Int($0) },
            caches: try JSONDecoder().decode([Caches.Entry].self, from: Data(caches.utf8)))
    }
}
