//! What the tests share.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use wholemem_core::*;

/// The node of each rank: alone, one node, equal nodes, a rank a node, and unequal nodes that interleave.
pub const TOPOLOGIES: [&str; 5] = ["0", "000", "0011", "012", "01210"];

/// Small buffers, so that modest batches take several rounds.
pub fn builder(device: Device, nodes: &str) -> GroupBuilder {
    let nodes = nodes.as_bytes().to_vec();
    Group::builder()
        .device(device)
        .timeout(Duration::from_secs(90))
        .buffer_bytes(64 << 10)
        .emulate_nodes(move |rank| nodes[rank] as usize)
}

pub fn on_threads<T: Send>(groups: Vec<Group>, body: impl Fn(&Group) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = groups
            .into_iter()
            .map(|group| scope.spawn(|| body(&{ group })))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a rank failed"))
            .collect()
    })
}

pub fn on_ranks<T: Send>(device: Device, nodes: &str, body: impl Fn(&Group) -> T + Sync) -> Vec<T> {
    on_threads(builder(device, nodes).threads(nodes.len()).unwrap(), body)
}

/// Every layout that the group allows, in device and host memory.
pub fn placements(group: &Group) -> Vec<(Layout, Location)> {
    let layouts = [
        Layout::Continuous,
        Layout::Chunked,
        Layout::Distributed,
        Layout::Hierarchy,
    ];
    let all = layouts
        .into_iter()
        .flat_map(|layout| [(layout, Location::Device), (layout, Location::Host)]);
    all.filter(|(layout, location)| layout.check(group, *location).is_ok())
        .collect()
}

/// A table of each placement.
pub fn tables<'a>(
    group: &'a Group,
    builder: impl Fn() -> TableBuilder<'a> + 'a,
) -> impl Iterator<Item = Table> + 'a {
    placements(group)
        .into_iter()
        .map(move |(layout, location)| {
            builder()
                .layout(layout)
                .location(location)
                .build(group)
                .unwrap()
        })
}

/// 0, 1, 2, …
pub fn ramp(len: usize) -> Vec<f32> {
    (0..len).map(|i| i as f32).collect()
}

pub fn rows_of<T: Copy>(all: &[T], ids: &[i64], dim: usize) -> Vec<T> {
    ids.iter()
        .flat_map(|&id| &all[id as usize * dim..][..dim])
        .copied()
        .collect()
}

pub fn read_all<T: Element>(table: &Table) -> Vec<T> {
    table.gather_ranges(&[0], &[table.rows() as i64]).unwrap()
}

pub fn zipf(seed: u64, rows: u64, count: usize) -> Vec<i64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count)
        .map(|_| ((((rows + 1) as f64).powf(random.f64()) as u64 - 1) * 2654435761 % rows) as i64)
        .collect()
}

pub fn sum(group: &Group, value: u64) -> u64 {
    group
        .all_gather(&value.to_le_bytes())
        .unwrap()
        .into_iter()
        .map(|bytes| u64::from_le_bytes(bytes.try_into().unwrap()))
        .sum()
}

#[track_caller]
pub fn fails<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = outcome else {
        panic!("expected {kind:?} with {words:?}")
    };
    assert!(
        error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)),
        "{:?}: {error}",
        error.kind()
    );
}

/// Runs `body` with a new folder, which is the same on every rank.
pub fn in_folder(group: &Group, body: impl FnOnce(PathBuf)) {
    let own = tempfile::tempdir().unwrap();
    body(
        String::from_utf8(
            group
                .all_gather(own.path().to_str().unwrap().as_bytes())
                .unwrap()
                .remove(0),
        )
        .unwrap()
        .into(),
    );
    group.barrier().unwrap();
}

type Hook = Box<dyn FnMut(&str)>;

thread_local! {
    static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
}

/// Calls `hook` whenever this thread reaches a stage, with the name of its span.
pub fn at_each_stage(hook: impl FnMut(&str) + 'static) {
    HOOK.set(Some(Box::new(hook)));
}

pub fn install_hooks() {
    struct Hooks;
    impl<S: tracing::Subscriber> Layer<S> for Hooks {
        fn on_new_span(&self, span: &tracing::span::Attributes, _: &tracing::Id, _: Context<S>) {
            HOOK.with_borrow_mut(|hook| {
                hook.iter_mut()
                    .for_each(|hook| hook(span.metadata().name()))
            });
        }
    }
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Hooks)).unwrap();
}
