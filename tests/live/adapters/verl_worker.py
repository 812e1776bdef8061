"""verl's agent-loop worker fills its queue, from which its trainer takes a batch and advantages."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import hydra
import psutil
import ray
import torch
import transfer_queue as tq
from scripted import GIVEN, MAX_TOKENS, SEES, SIZE, TEMPERATURE, prompt, report, row, seen
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ, PPOTrainer
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import get_router_handle


@ray.remote(num_cpus=0)
class Server:
    """Stands for the actor around an engine, which needs a GPU."""

    def __init__(self):
        self.global_steps = 7


async def generate(config, batch):
    balancer = get_router_handle({GIVEN.engine.removeprefix("http://"): Server.remote()})
    worker = AgentLoopWorkerTQ.__ray_actor_class__(config, LLMServerClient(config, balancer))
    await worker.generate_sequences(batch)
    await asyncio.gather(*worker.background_tasks)


loop = {"name": "tokentape", "_target_": "tokentape.trainers.verl.AgentLoop"}
Path("loops.yaml").write_text(json.dumps([loop | {"agent": "scripted.agent", "url": GIVEN.url}]))
rollout = {
    "name": "sglang",
    "n": SIZE,
    "temperature": TEMPERATURE,
    "response_length": MAX_TOKENS,
    "enable_rollout_routing_replay": not SEES,
    "agent.default_agent_loop": "tokentape",
    "agent.agent_loop_config_path": Path("loops.yaml").resolve(),
}
with hydra.initialize_config_module("verl.trainer.config", version_base=None):
    overrides = [f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()]
    overrides += [f"actor_rollout_ref.model.path={GIVEN.model}", "algorithm.adv_estimator=grpo"]
    overrides += ["transfer_queue.backend.SimpleStorage.num_data_storage_units=1"]
    overrides += ["algorithm.rollout_correction.bypass_mode=true"]  # No actor scores the rows.
    config = hydra.compose("ppo_trainer", overrides)

ray.init(
    _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=4, object_store_memory=10**8
)
tq.init(config.transfer_queue)
names = list(GIVEN.plans)
tasks = {"uid": names, "name": names, "raw_prompt": list(map(prompt, names))}
batch = get_tensordict(tasks | {"index": torch.arange(len(names))}, {"global_steps": 9})
tag = {"is_prompt": True, "status": "pending", "global_steps": 9}
tq.kv_batch_put(keys=names, partition_id="train", tags=[tag] * len(names))
asyncio.run(generate(config, batch))

taken, _ = ReplayBuffer("sync", {}, None, "drop", {}).sample(9, "train", len(names))
PPOTrainer._compute_advantage(SimpleNamespace(config=config), taken, {})
columns = ["input_ids", "response_mask", "rollout_log_probs", "advantages"]
columns.append("multi_modal_inputs" if SEES else "routed_experts")
more = seen if SEES else lambda experts: {"experts": experts[:-1].tolist()}
data = tq.kv_batch_get(keys=taken.keys, partition_id="train", select_fields=columns)
rows = [
    row(tokens, mask, logprobs, advantages[0], **more(rest))
    for tokens, mask, logprobs, advantages, rest in zip(*map(data.get, columns), strict=True)
]
report(
    rows=rows,
    versions=[[tag["min_global_steps"], tag["max_global_steps"]] for tag in taken.tags],
    listening=sorted(
        {
            socket.laddr.ip
            for process in psutil.Process().children(recursive=True)
            for socket in process.net_connections()
            if socket.status == psutil.CONN_LISTEN
        }
    ),
)
tq.close()
ray.shutdown()
