from .app.embedding import create_app as create_app
from .client.capturing.capture import capture as capture
from .client.capturing.capture import no_capture as no_capture
from .client.errors import ApiError as ApiError
from .client.errors import AttributionError as AttributionError
from .client.errors import HistoryError as HistoryError
from .client.errors import NotFoundError as NotFoundError
from .client.errors import TokentapeError as TokentapeError
from .client.errors import TooFewGroupsError as TooFewGroupsError
from .client.errors import UnreachableError as UnreachableError
from .client.group import TrajectoryGroup as TrajectoryGroup
from .client.histories.chat import ChatHistory as ChatHistory
from .client.histories.completions import PromptSpan as PromptSpan
from .client.histories.completions import (
    StringCompletionsHistory as StringCompletionsHistory,
)
from .client.histories.completions import (
    TokenCompletionsHistory as TokenCompletionsHistory,
)
from .client.histories.converting import MessagesHistory as MessagesHistory
from .client.histories.converting import ResponsesHistory as ResponsesHistory
from .client.histories.selecting import History as History
from .client.histories.source import Source as Source
from .client.record import Record as Record
from .client.record import first_occurrence_masks as first_occurrence_masks
from .client.rest.batching import Batch as Batch
from .client.rest.clients import AsyncClient as AsyncClient
from .client.rest.clients import AsyncRollout as AsyncRollout
from .client.rest.clients import Client as Client
from .client.rest.clients import Rollout as Rollout
from .client.rest.routes import GroupInfo as GroupInfo
from .client.trajectory import Trajectory as Trajectory
from .model.exchange import Exchange as Exchange
from .model.exchange import Generation as Generation
from .model.record import TokenFlag as TokenFlag
from .model.trajectory import TrajectoryInfo as TrajectoryInfo
from .tokenization.templates.loader import get_tokenizer as get_tokenizer
