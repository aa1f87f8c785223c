//! Work that may outlast the timeout, such as a load or a save.

use super::Collective;
use crate::{Error, Result};
use std::time::{Duration, Instant};

const AGREE_EVERY: Duration = Duration::from_secs(5);

impl Collective<'_> {
    /// Runs `steps`, each of which yields its bytes, `total` in all. The ranks agree every few
    /// seconds, so that the quick do not time out on the slow, and an error stops them all.
    pub fn run_steps(
        &self,
        activity: &str,
        total: u64,
        steps: impl Iterator<Item = Result<u64>>,
    ) -> Result<()> {
        let stretch = AGREE_EVERY.min(self.deadline().limit() / 4);
        let mut steps = steps.fuse();
        let mut done = 0;
        // Says whether steps are left.
        let mut run_a_stretch = || {
            let start = Instant::now();
            for bytes in steps.by_ref() {
                done += bytes?;
                if let Some(report) = &self.group().0.settings.progress {
                    report(activity, done, total);
                }
                self.deadline().check_interrupt()?;
                if start.elapsed() > stretch {
                    return Ok::<_, Error>(true);
                }
            }
            Ok(false)
        };
        while self.try_all(|| self.maximum(run_a_stretch()?.into()))? > 0 {}
        Ok(())
    }
}
