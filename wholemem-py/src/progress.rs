//! The progress bar of loads and saves.

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

/// Work below this ends before anyone could read a bar.
const BAR_FROM: u64 = 64 << 20;
const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {eta}";

/// Draws on a terminal only.
pub fn progress_bar() -> impl Fn(&str, u64, u64) + Send + Sync {
    let current = Mutex::new(None::<ProgressBar>);
    move |activity, done, total| {
        let mut current = current.lock();
        if done >= total || total < BAR_FROM {
            if let Some(bar) = current.take() {
                bar.finish_and_clear();
            }
            return;
        }
        let bar = current.get_or_insert_with(|| new_bar(total));
        bar.set_message(activity.to_owned());
        bar.set_length(total);
        bar.set_position(done);
    }
}

fn new_bar(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(TEMPLATE).unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style)
}
