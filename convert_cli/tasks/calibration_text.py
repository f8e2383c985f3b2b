"""The text that compression is calibrated on, for a model that cannot write its own. The gate uses none of it."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

_SENTENCES = """\
The council voted on Thursday to close the old bridge until engineers have inspected its supports.
What is the difference between a virus and a bacterium?
Shares of the carmaker fell 7% after it warned that profits would be lower than expected in 2024.
She opened the letter slowly, read it twice, and put it back in the drawer without a word.
Take one tablet with water every eight hours, and see a doctor if the fever lasts more than three days.
best running shoes for flat feet
This phone has a great camera, but the battery barely lasts until lunchtime.
The Roman Empire reached its greatest extent under Trajan, who ruled from 98 to 117.
To install the driver, download the file, double-click it, and restart your computer.
A triangle whose sides are 3, 4 and 5 units long has a right angle.
Hi Sam, could you send me the slides before tomorrow's meeting? Thanks!
The tenant shall pay the rent on the first day of each month, without any deduction.
With two minutes left, the home side scored from a corner and won the cup for the first time.
Glaciers form where more snow falls in winter than melts in summer.
A dull, overlong film that wastes a talented cast on a script with nothing to say.
how do I remove a red wine stain from a carpet
We propose a method that learns from unlabelled images, and evaluate it on three benchmarks.
Heat the oil in a large pan, add the onions and garlic, and fry them gently until soft.
SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name;
Der Zug nach München fährt heute um zehn Uhr von Gleis vier ab.
The central bank left interest rates unchanged, saying that inflation was still too high.
Our room was spotless, the staff were kind, and we would happily stay there again.
Who wrote the opera, and in which year was it first performed?
Elephants live in family groups that are led by the oldest female.
Error 404: the page that you requested could not be found on this server.
Los estudiantes deben entregar el trabajo antes del final de la semana.
Many people find that regular exercise helps them sleep and improves their mood.
The album was recorded in nine days, and sold more than two million copies.
lol no way, I thought you were joking when you said that last night
An atom consists of a nucleus of protons and neutrons, surrounded by electrons.
Heavy rain is expected across the north tonight, with a risk of flooding near rivers.
The court found that the company had misled its customers, and ordered it to repay them.
cheap flights from London to New York in March
Children learn to read faster when their parents read aloud to them.
今天天气很好 我们去公园散步吧
The function returns null if the key is missing, so check the result before you use it.
Is it safe to drink tap water in Mexico?
He was born in a small village in Kenya, and moved to Canada at the age of twelve.
Правительство обещало построить новую больницу к концу года.
Your order has shipped and should arrive within 3-5 business days.""".splitlines()
# This share of the words is drawn from the vocabulary, because so little text would leave most of it unseen.
_DRAWN = 0.1


def excerpts(tokenizer: Any, text: str | None, count: int, characters: int) -> Iterator[str]:
    """Each has at least so many characters. They come from all over `text`, or else from the built-in sentences."""
    generator = random.Random(0)
    for number in range(count):
        if text:
            start = number * len(text) // count
            yield "".join(itertools.islice(itertools.cycle(f"{text[start : start + characters]} "), characters))
            continue
        words = " ".join(generator.choices(_SENTENCES, k=characters // 16)).split()
        drawn = (tokenizer.decode([generator.randrange(tokenizer.vocab_size)], skip_special_tokens=True) for _ in words)
        yield " ".join(other if generator.random() < _DRAWN else word for word, other in zip(words, drawn, strict=True))
