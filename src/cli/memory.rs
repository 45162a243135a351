//! `--memory` and its default, and the limit on temporary files.

use std::path::Path;

use crate::error::{Error, Result};
use crate::util::spill::{TEMP_SPACE_LIMIT_VARIABLE, set_temp_space_limit};

const MIN_DEFAULT_BYTES: usize = 16 << 20;
/// The default for a process that has no memory limit.
const FALLBACK_BYTES: usize = 256 << 20;
/// The memory that a run needs in addition to the join: the program, and the pages in flight.
const RESERVED_BYTES: usize = 128 << 20;
/// cgroup v1 reports a value above this if there is no limit.
const UNLIMITED_BYTES: usize = 1 << 50;

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.0).ok());
    bytes.filter(|bytes| *bytes >= 1 << 20).ok_or("must be at least 1MiB, with a unit, such as 256MiB")
}

pub fn apply_temp_space_limit() -> Result<()> {
    let Some(text) = std::env::var_os(TEMP_SPACE_LIMIT_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(());
    };
    let text = text.to_string_lossy();
    let bytes = parse_size(&text).map_err(|requirement| {
        Error::usage(format!("{TEMP_SPACE_LIMIT_VARIABLE} is `{text}`, but {requirement}"))
    })?;
    set_temp_space_limit(bytes as u64);
    Ok(())
}

pub fn get_default_limit() -> usize {
    // In a container, the root of this hierarchy is the container's own cgroup.
    compute_default_limit(Path::new("/sys/fs/cgroup"))
}

fn compute_default_limit(cgroup_directory: &Path) -> usize {
    let read_limit =
        |file| std::fs::read_to_string(cgroup_directory.join(file)).ok()?.trim().parse::<usize>().ok();
    match read_limit("memory.max").or_else(|| read_limit("memory/memory.limit_in_bytes")) {
        Some(limit @ ..UNLIMITED_BYTES) => {
            (limit / 2).min(limit.saturating_sub(RESERVED_BYTES)).max(MIN_DEFAULT_BYTES)
        }
        _ => FALLBACK_BYTES,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_is_half_of_the_cgroup_limit_and_excludes_reserved_memory() {
        for (file, limit, mebibytes) in [
            ("memory.max", "1073741824\n", 512),
            ("memory.max", "201326592\n", 64),
            ("memory.max", "67108864\n", 16),
            ("memory.max", "max\n", 256),
            ("memory/memory.limit_in_bytes", "536870912\n", 256),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n", 256),
        ] {
            let cgroup = tempfile::tempdir().unwrap();
            std::fs::create_dir(cgroup.path().join("memory")).unwrap();
            std::fs::write(cgroup.path().join(file), limit).unwrap();
            assert_eq!(compute_default_limit(cgroup.path()), mebibytes << 20, "{file}: {limit}");
        }
    }
}
