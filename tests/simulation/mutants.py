#!/usr/bin/env python3
"""Disables each safety step in turn, and requires the simulation to report a violation.

    tests/simulation/mutants.py [--check] [WORD...]

    WORD      run only the mutants whose name contains one of the words
    --check   only verify that every mutant still matches the source

All mutants are compiled into one copy of the source, under target/, and TRUEUP_MUTANT selects one at run time.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TARGET_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
COPY_DIRECTORY = TARGET_DIRECTORY / "mutants"
SELECTOR = """
pub(crate) fn is_mutant(name: &str) -> bool {
    static SELECTED: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| std::env::var("TRUEUP_MUTANT").unwrap_or_default());
    *SELECTED == name
}
"""


class Scenario(NamedTuple):
    test_filter: str
    seeds: str


class Mutant(NamedTuple):
    """`code` must occur once in `path`, with any whitespace. In `replacement`, CODE stands for it, and MUTANT is true
    when this mutant is selected."""

    name: str
    scenario: Scenario
    path: str
    code: str
    replacement: str


REPAIR = Scenario("no_repair", "0..20000")
GATE = Scenario("the_gate_loses", "0..2000")
SWAP = Scenario("a_swap_loses", "0..2000")
SWAP_BESIDE_SYNC = Scenario("a_swap_beside_sync", "0..2000")
DEAD_INDEXER = Scenario("dead_indexer", "0..400")
SHORT_LIVED_ROWS = Scenario("short_lived", "0..400")
LAGGING_SOURCE = Scenario("lagging_source", "0..400")
OPEN_TRANSACTION = Scenario("open_transaction", "0..400")

DIRECT = "engine/repair/direct.rs"
PLAN = "reconcile/plan.rs"
CANDIDATE = "reconcile/compare/candidate.rs"
LEASE = "engine/state/lease.rs"
SKIP = "if !MUTANT { CODE }"
AND_NOT_MUTANT = "CODE && !MUTANT"
OR_MUTANT = "(MUTANT || CODE)"


def choose(alternative: str) -> str:
    return f"(if MUTANT {{ {alternative} }} else {{ CODE }})"


MUTANTS = [
    Mutant(
        "read the index before the source", REPAIR, "engine/lookup.rs",
        "let copies = if requested.is_empty() { Vec::new() } else { self.index.get_copies(&requested).await? };"
        " let open_transactions = match lists_transactions {"
        " true => self.transactions.wait_for_completion(self.source, None, SHORT_WAIT).await?.into(),"
        " false => Arc::<[String]>::default(), }; let fetched = self.source.fetch_documents(&ids).await?;",
        "let early = if MUTANT { Some(self.source.fetch_documents(&ids).await?) } else { None };"
        " CODE let fetched = early.unwrap_or(fetched);",
    ),
    Mutant("wait for settle", REPAIR, "engine/context.rs", "tokio::time::sleep(self.settings.settle).await;", SKIP),
    Mutant(
        "confirm at once only if the source is unchanged", REPAIR, CANDIDATE,
        "is_same_digest(self.source, lookup.get_source_digest())", OR_MUTANT,
    ),
    Mutant(
        "read the source again for an orphan", SHORT_LIVED_ROWS, "engine/scan/orphans.rs",
        "split_by_presence(&context.reader, batch, |candidate| candidate).await", choose("Ok((Vec::new(), batch))"),
    ),
    Mutant("journal before writing", REPAIR, DIRECT, "journal.record_in_flight(&unrecorded).await?;", SKIP),
    Mutant("replay the journal", REPAIR, "commands/repair.rs", "requests.is_empty()", OR_MUTANT),
    Mutant("keep an unacknowledged write in the journal", REPAIR, DIRECT, "|| effects.has_unknown_outcome", AND_NOT_MUTANT),
    Mutant("keep a deleted id in the journal", REPAIR, DIRECT, "|| effects.has_deleted", AND_NOT_MUTANT),
    Mutant(
        "keep a stalled run's ids for one more run", REPAIR, "engine/state/journal_state.rs",
        "self.for_next_run.entries.add_all(in_flight);", SKIP,
    ),
    Mutant("check the lease before a write", REPAIR, DIRECT, "journal.lease.ensure_held().await?;", SKIP),
    Mutant("wait for a silent holder's lease to expire", REPAIR, LEASE, "< other.term()", AND_NOT_MUTANT),
    Mutant(
        "fence the journal", REPAIR, LEASE,
        "record.token == self.token && record.holder.as_ref().is_none_or(|holder| *holder == self.holder)", OR_MUTANT,
    ),
    Mutant(
        "condition on an internal write", REPAIR, PLAN, "{ WriteCondition::Unchanged(hashed_copy.copy.revision) }",
        choose("WriteCondition::External(hashed_copy.copy.version + 99)"),
    ),
    Mutant("condition on an internal create", REPAIR, PLAN, "WriteCondition::Absent", choose("WriteCondition::ExternalGte(99)")),
    Mutant(
        "condition on an internal delete", REPAIR, PLAN,
        "Versioning::Internal => WriteCondition::Unchanged(hashed_copy.copy.revision),",
        "Versioning::Internal if MUTANT => WriteCondition::ExternalGte(hashed_copy.copy.version + 99), CODE",
    ),
    Mutant(
        "no sequence-number write to an external index", REPAIR, PLAN, "Versioning::Internal => overwritten.map_or(",
        "_ if MUTANT => overwritten.map_or(WriteCondition::Absent, |each| WriteCondition::Unchanged(each.copy.revision)), CODE",
    ),
    Mutant(
        "no sequence-number delete in an external index", REPAIR, PLAN, "WriteCondition::ExternalGte(hashed_copy.copy.version)",
        choose("WriteCondition::Unchanged(hashed_copy.copy.revision)"),
    ),
    Mutant(
        "external_gte only over a live copy", REPAIR, PLAN, "WriteCondition::External(version)",
        choose("WriteCondition::ExternalGte(version)"),
    ),
    Mutant(
        "write the correct copy before deleting an extra copy", REPAIR, PLAN, "!is_kept_copy_correct(expected)",
        "CODE && (!MUTANT || lookup.copies().all(|each| each.has_routing(&lookup.id, expected.routing.as_deref())))",
    ),
    Mutant(
        "verify a write", REPAIR, "engine/repair/attempt.rs", "self.last_write = Some((write, result));",
        'if MUTANT && matches!(result, WriteResult::Applied(_)) { self.close(Outcome::Repaired, "") } CODE',
    ),
    Mutant("undo a write that raced with a delete", REPAIR, DIRECT, "|| attempt.effects.has_put;", "|| attempt.effects.has_put && !MUTANT;"),
    Mutant(
        "undo a crashed run's write", REPAIR, "engine/context.rs", "request.is_journaled", "(CODE && !MUTANT)",
    ),
    Mutant("clear the gate after a write", GATE, DIRECT, "outbox.clear_gate(&requests, claim).await", OR_MUTANT),
    Mutant(
        "store a fingerprint only over a claim", GATE, "engine/invalidation/gate.rs",
        "self.store.compare_and_set(&claim.token, &entries).await?;",
        "if MUTANT { for entry in &entries { self.store.set(&[&entry.key], &entry.value, entry.ttl).await?; } } else { CODE }",
    ),
    Mutant("keep a pending invalidation in the journal", GATE, DIRECT, "|| !request.pending_invalidation.is_empty()", AND_NOT_MUTANT),
    Mutant(
        "invalidate the keys of the old copy too", GATE, "engine/invalidation/outbox.rs", "copies.chain(",
        "copies.filter(|_| !MUTANT).chain(",
    ),
    Mutant(
        "recover another run's journal", GATE, "engine/state/recovery.rs",
        "target.import_journal(other).await.map(|()| None)", choose("Ok(None)"),
    ),
    # One mutant in two places: either check stops a run that has written to the old index.
    Mutant("stop when the alias has moved", SWAP_BESIDE_SYNC, DIRECT, "self.context.reader.index.check_alias_unchanged().await?;", SKIP),
    Mutant(
        "stop when the alias has moved", SWAP_BESIDE_SYNC, "engine/repair/driver.rs",
        "shutdown.run_until_shutdown(reader.index.check_alias_unchanged()).await", choose("Ok(())"),
    ),
    Mutant(
        "catch up after a swap", SWAP, "commands/rebuild/mod.rs",
        "catch_up_after_swap(rebuild, &swap, Some(context.reader.index)).await", choose("Ok(journal.set_swap(None))"),
    ),
    Mutant("invalidate what a swap replaced", SWAP_BESIDE_SYNC, "commands/rebuild/catch_up.rs", "!outbox.is_enabled()", OR_MUTANT),
    Mutant(
        "keep an undelivered invalidation", GATE, "engine/state/journal.rs",
        "undelivered.iter().for_each(|request| for_next_run.entries.add(request));", SKIP,
    ),
    Mutant("journal a swap", SWAP, "commands/rebuild/mod.rs", "journal.set_swap(Some(swap.clone()));", SKIP),
    Mutant("recheck a row that changed again", DEAD_INDEXER, CANDIDATE, "None => false,", "None if MUTANT => return RecheckResult::CaughtUp, CODE"),
    Mutant("find a copy that stays absent", DEAD_INDEXER, CANDIDATE, "=> is_last", AND_NOT_MUTANT),
    Mutant(
        "refuse a source that is behind", LAGGING_SOURCE, "reconcile/preflight/stamps.rs",
        "self.later_ids.len() >= MIN_LATER_COUNT", AND_NOT_MUTANT,
    ),
    Mutant("wait for open transactions", OPEN_TRANSACTION, DIRECT, "wait_for_commits(reader, guards, &mut open, &lookups).await?;", SKIP),
]  # fmt: skip


def mutate_file(path: str) -> str:
    """Returns the text of src/`path` with all of its mutants applied."""
    text, separator, unit_tests = (ROOT / "src" / path).read_text().partition("\nmod tests {")
    edits = []
    for mutant in MUTANTS:
        if mutant.path == path:
            matches = list(re.finditer(r"\s*".join(map(re.escape, mutant.code.split())), text))
            if len(matches) != 1:
                sys.exit(f"the code of the mutant '{mutant.name}' occurs {len(matches)} times in src/{path}; expected once")
            replacement = mutant.replacement.replace("MUTANT", f'crate::is_mutant("{mutant.name}")')
            edits.append((*matches[0].span(), replacement.replace("CODE", matches[0][0])))
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text + separator + unit_tests


def build_simulation(mutated_files: dict[str, str]) -> str:
    """Returns the path of the test binary."""
    shutil.rmtree(COPY_DIRECTORY, ignore_errors=True)
    for directory in ("src", "tests/simulation", "tests/couchbase-standin"):
        shutil.copytree(ROOT / directory, COPY_DIRECTORY / directory)
    for name in ("Cargo.toml", "Cargo.lock"):
        shutil.copy(ROOT / name, COPY_DIRECTORY)
    # Without a binary target, the build cannot replace target/debug/trueup.
    (COPY_DIRECTORY / "src/main.rs").unlink()
    for path, text in mutated_files.items():
        (COPY_DIRECTORY / "src" / path).write_text(text)
    library = COPY_DIRECTORY / "src/lib.rs"
    library.write_text("#![allow(unused_parens)]\n" + library.read_text() + SELECTOR)
    command = ["cargo", "test", "--locked", "--workspace", "--test", "simulation", "--no-run"]
    command += ["--target-dir", str(TARGET_DIRECTORY), "--message-format", "json-render-diagnostics"]
    messages = subprocess.run(command, cwd=COPY_DIRECTORY, stdout=subprocess.PIPE, text=True, check=True).stdout
    artifacts = [json.loads(line) for line in messages.splitlines()]
    return next(each["executable"] for each in artifacts if each.get("target", {}).get("name") == "simulation")


def find_violation(binary: str, mutant: Mutant) -> str | None:
    """Stops the simulation at its first violation. A failure of any other kind does not count."""
    environment = {"TRUEUP_SEEDS": mutant.scenario.seeds, **os.environ, "TRUEUP_MUTANT": mutant.name}
    command = [binary, "--nocapture", mutant.scenario.test_filter]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        violation = next((line.strip() for line in process.stdout or () if re.match(r"seed \d+: ", line)), None)
        process.kill()
    return violation


def main() -> None:
    mutated_files = {path: mutate_file(path) for path in {mutant.path for mutant in MUTANTS}}
    words = sys.argv[1:]
    if words == ["--check"]:
        return
    mutants_by_name = {mutant.name: mutant for mutant in MUTANTS}
    selected = [mutant for mutant in mutants_by_name.values() if not words or any(word in mutant.name for word in words)]
    binary, survivor_count = build_simulation(mutated_files), 0
    for mutant in selected:
        started = time.monotonic()
        violation = find_violation(binary, mutant)
        survivor_count += violation is None
        print(f"{mutant.name:54} {time.monotonic() - started:4.0f} s  {violation or 'SURVIVED'}", flush=True)
    print(f"{len(selected) - survivor_count} passed; {survivor_count} survived")
    sys.exit(survivor_count > 0)


if __name__ == "__main__":
    main()
