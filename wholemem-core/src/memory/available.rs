//! Refuses host memory that the machine does not have.

use crate::Result;
use std::path::{Path, PathBuf};
use wholemem_comm::{ensure, error};

/// A vector of zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    if bytes >= 1 << 30 {
        check_available(bytes as u64)?;
    }
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| error!(OutOfMemory, "cannot allocate {bytes} bytes of host memory"))
}

/// Refuses `bytes` unless the machine and this process's control groups have them. Linux would
/// grant the mapping, and kill the process when it is touched.
pub(crate) fn check_available(bytes: u64) -> Result<()> {
    let mut available = match number_in("/proc/meminfo", "MemAvailable:") {
        Some(kib) => kib << 10,
        None => u64::MAX,
    };
    for group in own_control_group().ancestors() {
        if let Some(left) = left_in_control_group(group) {
            available = available.min(left);
        }
    }
    ensure!(
        bytes <= available,
        OutOfMemory,
        "this machine needs {bytes} bytes and has {available} available"
    );
    Ok(())
}

fn own_control_group() -> PathBuf {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"));
    Path::new("/sys/fs/cgroup").join(own.unwrap_or(""))
}

/// The bytes that `group` may still take, if it has a limit. Cached files give way to them.
fn left_in_control_group(group: &Path) -> Option<u64> {
    let limit = number_in(group.join("memory.max"), "")?;
    let used = number_in(group.join("memory.current"), "")?;
    let statistic = |key| number_in(group.join("memory.stat"), key).unwrap_or(0);
    let cached = statistic("active_file ") + statistic("inactive_file ");
    Some((limit + cached).saturating_sub(used))
}

/// The number after `key` in a file of such lines, or the file's only number.
fn number_in(path: impl AsRef<Path>, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}
