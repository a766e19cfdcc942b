"""Small, seeded changes to what is valid, since what is wholly random never passes the door."""

import copy
import math
import os
import random

from google.protobuf.descriptor import FieldDescriptor

from tests.support.properties import SCALE

SEED = os.environ.get("DISAGG_FUZZ_SEED", "0")

INTEGERS = [0, 1, 2, 3, 7, 15, 16, 17, 21, 129, 255, 256, 511, 512, 1024, 10**6, 2**31 - 1]
HUGE = [-1, -2, -(2**31), 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1, -(2**63), 10**40]
FLOATS = [0.0, -0.0, 0.5, 1.0, 2.0, -1.5, 100.0, 1e-9, 1e-45, 5e-324, 1e38, 1e308]
FLOATS += [math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "a", "0", "-1", "null", "auto", "\0", "\n", "é😀\u202e", "{{ 7 * 7 }}", "%s {0}"]
TEXTS += ["(", "[", "{", "\\", "#", "#/$defs/a", "(a*)*b", "a{99999}", "<think>", "x" * 3000]


def cases(count):
    """Each has its own generator, so that one case does not depend on those before it."""
    return [random.Random(f"{SEED}/{index}") for index in range(count * SCALE)]


def pick_value(rng, names):
    kind = rng.choice([INTEGERS, HUGE, FLOATS, TEXTS, names, [None, True, False, [], {}, "\ud800"]])
    value = copy.copy(rng.choice(kind))
    return rng.choice([value] * 6 + [[value], {rng.choice(names): value}])


def _places(node):
    keys = list(node) if isinstance(node, dict) else range(len(node))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def mutated(rng, document, names):
    """A changed copy of a JSON object. `names` are keys that mean something somewhere in it."""
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        parent, key = rng.choice(places)
        old, roll = parent[key], rng.random()
        if roll < 0.5:
            parent[key] = _alike(rng, old, names)
        elif roll < 0.6 and parent is not root:
            del parent[key]
        elif roll < 0.7:
            donor, at = rng.choice(places)
            parent[key] = copy.deepcopy(donor[at])
        else:
            parent[key] = pick_value(rng, names)
    return root[0]


def _alike(rng, old, names):
    match old:
        case bool():
            return not old
        case int():
            return rng.choice(INTEGERS + HUGE)
        case float():
            return rng.choice(FLOATS)
        case str():
            return rng.choice([rng.choice(TEXTS), rng.choice(names), spliced(rng, old, TEXTS)])
        case list():
            return copy.deepcopy(old) * rng.choice([0, 2, 5])
        case dict():
            return old | {rng.choice(names): pick_value(rng, names)}
    return pick_value(rng, names)


def spliced(rng, text, pieces):
    start = rng.randint(0, len(text))
    return text[:start] + rng.choice(pieces) + text[start + rng.choice([0, 0, 1, 3, 40]) :]


# A receiver would dial these, so they are only ever cleared.
_DESTINATIONS = ("address", "handshakes")


def mutate_message(rng, message):
    """Changes one field of a protobuf message in place, at any depth."""
    owner, field = rng.choice(list(_fields(message)))
    current = getattr(owner, field.name)
    if field.name in _DESTINATIONS or rng.random() < 0.1:
        owner.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        key, value = (_scalar(rng, part) for part in field.message_type.fields)
        current[key] = value
    elif field.is_repeated:
        _mutate_list(rng, current, field)
    elif field.message_type:
        current.SetInParent()
    else:
        setattr(owner, field.name, _scalar(rng, field))


def _fields(message):
    yield from ((message, field) for field in message.DESCRIPTOR.fields)
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for child in value[:2] if field.is_repeated else [value]:
                yield from _fields(child)


def _mutate_list(rng, items, field):
    roll = rng.random()
    if items and roll < 0.3:
        del items[rng.randrange(len(items)) :]
    elif items and roll < 0.6:
        items.extend(list(items) * rng.choice([1, 20]))
    elif field.message_type:
        items.add()
    else:
        items.insert(rng.randint(0, len(items)), _scalar(rng, field))


_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
    FieldDescriptor.CPPTYPE_ENUM: range(8),
    FieldDescriptor.CPPTYPE_BOOL: range(2),
}


def _scalar(rng, field):
    if field.type == field.TYPE_BYTES:
        return rng.choice(TEXTS).encode()
    if field.type == field.TYPE_STRING:
        return rng.choice(TEXTS)
    if field.cpp_type not in _RANGES:
        return rng.choice(FLOATS)
    number = rng.choice([each for each in INTEGERS + HUGE if each in _RANGES[field.cpp_type]])
    return bool(number) if field.type == field.TYPE_BOOL else number
