//! Work that may outlast the timeout, such as a load or a save.

use super::Collective;
use crate::Result;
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
        loop {
            self.expect_agreement();
            let start = Instant::now();
            let mut unfinished = false;
            for bytes in steps.by_ref() {
                done += bytes?;
                if let Some(report) = &self.group().0.settings.progress {
                    report(activity, done, total);
                }
                self.deadline().check_interrupt()?;
                if start.elapsed() > stretch {
                    unfinished = true;
                    break;
                }
            }
            if self.maximum(unfinished.into())? == 0 {
                return Ok(());
            }
        }
    }
}
