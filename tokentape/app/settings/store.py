"""Where data is kept."""

from pathlib import Path

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

ENV_PREFIX = "TOKENTAPE_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        extra="forbid",
        hide_input_in_errors=True,
    )


class StoreSettings(Settings):
    data_dir: Path = Field(
        default=Path("tokentape-data"), description="The folder for the journal and SQLite."
    )
    db: str | None = Field(
        default=None,
        description="A postgresql:// or sqlite:/// URL. By default, SQLite in the data folder.",
        repr=False,
    )

    replica_timeout: float = Field(
        default=60,
        gt=0,
        description="Seconds of silence after which a proxy is no longer waited for.",
    )

    @property
    def sqlite_file(self) -> Path:
        return self.data_dir / "tokentape.db"
