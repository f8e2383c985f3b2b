"""The short texts on which embeddings, rankings and labels are compared. Each query has a near and a far answer."""

ANSWERS = {
    "how long does the ferry take": (
        "The crossing takes forty minutes in calm weather.",
        "Boats to the island leave the harbour twice a day.",
        "I hated every minute of that cold, miserable trip.",
    ),
    "Why does bread rise?": (
        "Yeast gives off carbon dioxide, and the dough traps it in small bubbles.",
        "The best loaf I have ever tasted, with a wonderful crust!",
        "Le pain lève grâce à la levure.",
    ),
    "python sort a list in reverse": (
        "Call sorted(items, reverse=True) to get a new list from largest to smallest.",
        "def search(items, wanted): return bisect_left(items, wanted)",
        "Pythons are large snakes that live in Africa, Asia and Australia.",
    ),
    "museum ticket price": (
        "Tickets cost €12.50 for adults and €6 for students.",
        "The exhibition was fine, though not really worth the queue.",
        "美術館の入場料はいくらですか",
    ),
    "I can't log in to my account": (
        "Reset your password from the link on the sign-in page.",
        "Support never answered, and I want my money back.",
        "OK",
    ),
}
