"""Do speculation's bookkeeping in PyTorch, under the names of SGLang's CPU kernels.

A request's drafts are a tree whose nodes come after their parents; node 0 is the last token that
was sampled. `retrieve_next_token` holds each node's first child, and `retrieve_next_sibling` the
next child of its parent, or -1. Results are written into the tensors that are passed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# SGLang's `TreeMaskMode.FULL_MASK`: a node's row also covers its request's prefix.
_WITH_PREFIX = 0


def build_tree_kernel_efficient_cpu(
    parent_list: Tensor,  # Per draft step and branch: the candidate that it continues.
    selected: Tensor,  # Per node after the root: the candidate that it is.
    seq_lens: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    retrieve_index: Tensor,
    retrieve_next_token: Tensor,
    retrieve_next_sibling: Tensor,
    topk: int,
    steps: int,
    nodes: int,
    mode: Any,
) -> None:
    masks = torch.eye(nodes, dtype=torch.bool).repeat(len(seq_lens), 1, 1)
    for mask, branches, chosen in zip(masks, parent_list.tolist(), selected.tolist(), strict=True):
        for node, candidate in enumerate(chosen, start=1):
            branch = candidate // topk
            # A tie in the scores can leave out a parent. Its child is then just a poor draft.
            known = branch and branches[branch] in chosen[:node]
            mask[node] |= mask[chosen.index(branches[branch]) + 1 if known else 0]
    prefixes = seq_lens.tolist() if mode == _WITH_PREFIX else [0] * len(masks)
    rows = [
        pad(mask, (n, 0), value=True).flatten() for mask, n in zip(masks, prefixes, strict=True)
    ]
    tree_mask[: sum(map(len, rows))] = torch.cat(rows)
    links = retrieve_index, retrieve_next_token, retrieve_next_sibling
    reconstruct_indices_from_tree_mask(masks, seq_lens, positions, *links, len(masks), nodes)


def reconstruct_indices_from_tree_mask(
    tree_mask: Tensor,  # Per node: itself and its ancestors.
    seq_lens: Tensor,
    positions: Tensor,
    retrieve_index: Tensor,
    retrieve_next_token: Tensor,
    retrieve_next_sibling: Tensor,
    rows: int,
    nodes: int,
) -> None:
    ancestors = tree_mask.view(rows, nodes, nodes).tril(-1)
    positions[:] = (seq_lens[:, None] + ancestors.sum(-1)).flatten()
    retrieve_index[:] = torch.arange(rows * nodes).view(rows, nodes)
    children, siblings = ([[-1] * nodes for _ in range(rows)] for _ in range(2))
    for row, parents in enumerate((ancestors * torch.arange(nodes)).amax(-1).tolist()):
        for node in range(nodes - 1, 0, -1):
            siblings[row][node], children[row][parents[node]] = children[row][parents[node]], node
    retrieve_next_token[:], retrieve_next_sibling[:] = map(torch.tensor, (children, siblings))


def verify_tree_greedy_cpu(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    tables = candidates, target_predict, retrive_next_token, retrive_next_sibling
    for row, (tokens, wanted, children, siblings) in enumerate(
        zip(*(table.tolist() for table in tables), strict=True)
    ):
        path, node = [0], children[0]
        while node >= 0 and len(path) < accept_index.shape[1]:
            if tokens[node] == wanted[path[-1]]:
                path, node = [*path, node], children[node]
            else:
                node = siblings[node]
        accept_index[row, : len(path)] = retrive_index[row, path]
        predicts[retrive_index[row, path]] = target_predict[row, path].to(predicts.dtype)
        accept_token_num[row] = len(path) - 1


def fill_bonus_tokens_cpu(accepted: Tensor, lengths: Tensor, bonus: Tensor, stride: int) -> None:
    bonus[:] = accepted.view(-1, stride)[torch.arange(len(lengths)), lengths - 1]


def fill_accept_out_cache_loc_cpu(accept_index: Tensor, slots: Tensor, accepted: Tensor) -> None:
    found = slots[accept_index[accept_index >= 0]]
    accepted[: len(found)] = found


def assign_draft_cache_locs_contiguous_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, slots: Tensor, width: int, topk: int, steps: int
) -> None:
    assign_extend_cache_locs_cpu(rows, table, starts, starts + topk * steps, slots, width)


def assign_extend_cache_locs_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, width: int
) -> None:
    found = torch.cat(_parts(rows, table, starts, ends))
    slots[: len(found)] = found


def assign_req_to_token_pool_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, width: int
) -> None:
    for part in _parts(rows, table, starts, ends):
        part[:], slots = slots[: len(part)], slots[len(part) :]


def gather_spec_extras(rows: Tensor, *buffers: Tensor | None) -> list[Tensor | None]:
    return [None if buffer is None else buffer[rows] for buffer in buffers]


def parents_of(children: Tensor, siblings: Tensor) -> Tensor:
    """Return each node's parent as `[requests, nodes]`. The root is its own."""
    parents, rows = torch.zeros_like(children), torch.arange(len(children))
    for node in range(children.shape[1]):
        for links, parent in (
            (children, torch.full_like(rows, node)),
            (siblings, parents[:, node]),
        ):
            linked = links[:, node] >= 0
            parents[rows[linked], links[linked, node]] = parent[linked].to(parents.dtype)
    return parents


def _parts(rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor) -> list[Tensor]:
    bounds = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    return [table[row, start:end] for row, start, end in bounds]
