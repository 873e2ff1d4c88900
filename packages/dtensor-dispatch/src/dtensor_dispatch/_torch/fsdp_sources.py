"""For each leaf of FSDP2, the releases that it was checked against, by the digest of its contract.

To add a release, read the functions that the contract names, and add what `contracts.digest` gives for it.
"""

CHECKED: dict[str, dict[str, str]] = {
    "ranges": {"0b5942c7": "2.13", "4d09d31b": "2.16"},
    "disabling Dynamo": {"022dfd4e": "2.13", "c0be9cd8": "2.16"},
    "finding a hook": {"06d6664c": "2.16"},
    "casting inputs": {"e97d01f2": "2.13", "5deb2ed4": "2.16"},
    "hooking inputs": {"063ba466": "2.13", "2a406268": "2.16"},
    "listing shards": {"bc2b2da6": "2.13", "7a90f491": "2.16"},
    "copying shards in": {"62749d13": "2.13", "6c1998a5": "2.16"},
    "copying parameters out": {"e380f7e9": "2.13", "c18340be": "2.16"},
    "unsharding": {"22a35f33": "2.13 2.16"},
    "resharding": {"2da93e62": "2.13", "a3721b6b": "2.16"},
    "copying gradients in": {"d9d857c4": "2.13"},
    "wrapping": {"05a347d9": "2.13", "ee0380d9": "2.16"},
    "a state's type checks": {"e64b9c07": "2.16"},
    "a group's type checks": {"e64b9c07": "2.16"},
}
