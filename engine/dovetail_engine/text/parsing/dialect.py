"""The patterns of a `LooseJsonReader` that depend on a format's markers."""

import regex

from dovetail_engine.text.parsing.cursor import END, GAP, any_of

KEY = r"[\w.$@-]{1,128}"


class Dialect:
    """The markers of a format that can stand in or after its arguments.

    `ends` end a call. `quote` is a marker for strings that have no escapes, and `opener` begins
    the next call. A dialect with such a quote is laid out anew, and JSON keeps its layout.
    """

    def __init__(
        self, *ends: str, quote: str = "", opener: str = "", rejoins: bool = False
    ) -> None:
        self.quote = quote
        self.rejoins = rejoins
        """Whether a parameter that follows the last bracket still belongs to the arguments."""
        quotes = any_of(filter(None, ['"', "'", quote]))
        stop = any_of([*ends, END])
        self.stop = regex.compile(stop)
        self.marked_quote = regex.compile(regex.escape(quote) if quote else "(?!)")
        self.last = regex.compile(rf"[\s,}}\])]{{0,64}}{stop}")
        """Only closing brackets are left before the end of the call."""
        self.next_item = regex.compile(rf"{GAP}{quotes}")
        key = rf"(?P<key>{KEY})|{quotes}(?P<key>[^\"'<\n]{{1,128}})(?P<quoted>{quotes})"
        self.next_key = regex.compile(rf"{GAP}[,;]?{GAP}(?:{key}){GAP}[:=]")
        mark = self.marked_quote.pattern
        self.doubled_quote = regex.compile(rf"{mark}[,}}\]]")
        """A quote marker that closes a string once more."""
        self.quote_before_colon = regex.compile(rf"{mark}[:=]")
        self.unclosed = regex.compile(
            rf"([}}\])]{{0,8}}){any_of(ends)}{GAP}{any_of([END, opener])}"
        )
        """The call ends, though a string is still open."""
        later_string = rf"(?::[^<]{{0,100}})?:{mark}[^,}}\]\s]"
        last_value = rf":[^<]{{1,100}}\}}{any_of(ends)}"
        self.key_in_unclosed = regex.compile(rf",{GAP}({KEY})(?:{later_string}|{last_value})")
        """The next parameter begins, though a string is still open."""


JSON = Dialect()
