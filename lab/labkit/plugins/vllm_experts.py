"""The vLLM worker for `--enable-return-routed-experts`."""

import numpy as np
import torch
from transformers.modeling_outputs import MoeModelOutputWithPast
from vllm.distributed.aux_output_connector.connector import AuxRequestOutput
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig
from vllm.v1.outputs import ModelRunnerOutput

from labkit.plugins.vllm_worker import LabWorker


class ExpertsWorker(LabWorker):
    """Also reports the experts that each token was routed to."""

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        self._model.config.output_router_logits = True
        self._model.base_model.register_forward_hook(self._note_experts)

    def _note_experts(self, model: object, inputs: object, output: MoeModelOutputWithPast) -> None:
        top = torch.stack(output.router_logits, 1).topk(self._model.config.num_experts_per_tok)
        self._experts.append(top.indices.numpy().astype(np.uint8))

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        self._starts = scheduler_output.aux_output_connector_metadata.requests
        self._new = {request.req_id for request in scheduler_output.scheduled_new_reqs}
        self._experts: list[np.ndarray] = []
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput:
        output = super().sample_tokens(grammar_output)
        output.aux_output_connector_output = {}
        for request_id, rows in zip(output.req_ids, self._experts, strict=True):
            start = self._starts[request_id]
            wanted = rows[start:] if request_id in self._new else rows
            output.aux_output_connector_output[request_id] = AuxRequestOutput(start, wanted)
        return output

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """Declare a layer, which stays empty, since vLLM tracks experts by cache block."""
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        block_size = self.cache_config.block_size
        spec = AttentionSpec(block_size, num_kv_heads=1, head_size=1, dtype=torch.float32)
        return {"layers.0": KVCacheLayerConfig(manager, spec)}

    def determine_available_memory(self) -> int:
        """Offer room for a full batch at full length, so that no request is preempted."""
        (layer,) = self.get_kv_cache_layer_configs().values()
        requests = self.scheduler_config.max_num_seqs + 1
        return requests * layer.max_memory_usage_bytes(self.vllm_config)
