"""How well readers agree, and where a model stands among them."""

from dataclasses import dataclass

from lobule.settings import AnalyseSettings, Consensus, FileName


@dataclass(kw_only=True)
class AgreementSettings(AnalyseSettings):
    """The settings of `analysis=agreement`. docs/agreement.md describes them."""

    table: FileName
    consensus: Consensus = Consensus.median
    model: str | None = None
    order: list[str] | None = None


SETTINGS = AgreementSettings
EXAMPLE = "table=readers.csv model=AI"
HELP = {
    "table=FILE": "the readers' labels: a row per read, or a column per reader",
    "model=NAME": "the reader that is a model, and has no vote",
    "consensus=median|mean": "how a tie between labels is settled",
    "order=[low,high]": "the order of labels that are words",
}
