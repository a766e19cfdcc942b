"""Adds the fix to a failure whose words, from a kubelet or a process, cannot know the spec."""

import re
from dataclasses import replace

from disagg_api.spec import Model
from disagg_operator.plan.problems import Problem
from disagg_operator.resources.model_volumes import IMAGE_FOLDER, MODELS_FOLDER

_UNWRITABLE = re.compile("Permission denied|Read-only file system")
# From the scheduler, the kubelet's limits and its eviction under disk pressure, and a full disk.
_OUT_OF_DISK = re.compile(
    'ephemeral[- ](local )?storage|EmptyDir volume "models"|No space left on device', re.IGNORECASE
)
# A runtime without image volumes either fails on an empty path, or mounts an empty folder.
_NOT_MOUNTED = re.compile(f'failed to mkdir ""|model\\.name: .*{IMAGE_FOLDER}')


def with_advice(problem: Problem, model: Model) -> Problem:
    advice = _advice(problem.words, model)
    return replace(problem, words=f"{problem.words.rstrip('.')}. {advice}") if advice else problem


def _advice(words: str, model: Model) -> str | None:
    if model.cache and MODELS_FOLDER in words and _UNWRITABLE.search(words):
        return (
            f"The pod's user cannot write to the claim {model.cache.claim_name}, and most shared "
            "file systems ignore fsGroup. Give that user the volume's top folder (on EFS, by an "
            "access point), or put the folder's group in the templates' supplementalGroups"
        )
    if model.image and _NOT_MOUNTED.search(words):
        return (
            "If model.image has that folder, the node's container runtime cannot mount images: "
            "it takes containerd 2.1 or CRI-O 1.31, or later"
        )
    if not (model.cache or model.image) and _OUT_OF_DISK.search(words):
        return (
            "Each worker pod keeps the whole checkpoint on its node's disk. Give its size in "
            "model.volume.size, with a storageClassName if the nodes lack the room, or share a "
            "claim with model.cache"
        )
    return None
