"""The rollout manager of miles or slime generates one step's samples, and makes its train data."""

import json
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from scripted import GIVEN, MAX_TOKENS, SEES, SIZE, TEMPERATURE, agent, prompt, report, row, seen

from tokentape.trainers.slime import generate_function

generate = generate_function(agent, url=GIVEN.url)


class Arguments(Namespace):
    """Their parser needs Megatron. What is not set here is off."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


lines = (json.dumps({"prompt": prompt(name), "label": name}) for name in GIVEN.plans)
Path("tasks.jsonl").write_text("\n".join(lines))
package = GIVEN.package
args = Arguments(
    custom_generate_function_path="__main__.generate",
    custom_reward_post_process_path="tokentape.trainers.slime.post_process_rewards",
    use_dynamic_global_batch_size=True,
    rollout_function_path=f"{package}.rollout.sglang_rollout.generate_rollout",
    eval_function_path=f"{package}.rollout.sglang_rollout.generate_rollout",
    data_source_path=f"{package}.rollout.data_source.RolloutDataSourceWithBuffer",
    hf_checkpoint=GIVEN.model,
    prompt_data="tasks.jsonl",
    input_key="prompt",
    label_key="label",
    rollout_global_dataset=True,
    n_samples_per_prompt=SIZE,
    rollout_batch_size=len(GIVEN.plans),
    over_sampling_batch_size=len(GIVEN.plans),
    global_batch_size=SIZE * len(GIVEN.plans),
    rollout_temperature=TEMPERATURE,
    rollout_top_p=1.0,
    rollout_top_k=-1,
    rollout_max_response_len=MAX_TOKENS,
    advantage_estimator="grpo",
    rewards_normalization=True,
    grpo_std_normalization=True,
    use_rollout_routing_replay=not SEES,
    num_layers=3,
    moe_router_topk=2,
    sglang_router_ip="127.0.0.1",
    sglang_router_port=urlsplit(GIVEN.router).port,
    sglang_server_concurrency=16,
    rollout_num_gpus=1,
    rollout_num_gpus_per_engine=1,
    debug_train_only=True,  # It starts no engines.
)

# The manager imports SGLang only to start engines, and Ray only to share a lock.
for name in (
    *("sglang", "sglang.srt.constants", "sglang.srt.debug_utils.dumper"),
    f"{package}.backends.sglang_utils.sglang_engine",
):
    sys.modules[name] = mock.MagicMock()
theirs = import_module(f"{package}.ray.rollout")
with mock.patch.object(theirs, "Lock"), mock.patch("ray.init", side_effect=AssertionError):
    manager = theirs.RolloutManager.__ray_actor_class__(args, None)
    manager.train_parallel_config = {"dp_size": 1}
    theirs.init_http_client(args)
    samples, _ = manager._get_rollout_data(0)
    data = manager._convert_samples_to_train_data(samples)

if package == "miles":
    for sample in samples:
        sample.validate()
columns = ["tokens", "loss_masks", "rollout_log_probs", "rewards"]
columns.append("multimodal_train_inputs" if SEES else "rollout_routed_experts")
more = seen if SEES else lambda experts: {"experts": experts.tolist()}
rows = zip(*map(data.get, columns), strict=True)
report(rows=[row(*values, **more(rest)) for *values, rest in rows])
