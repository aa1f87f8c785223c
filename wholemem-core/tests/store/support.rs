//! What the tests share.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use wholemem_core::*;

/// The node of each rank: alone, one node, equal nodes, a rank a node, and unequal nodes that
/// interleave. A topology may go on with `/` and each rank's island within its node.
pub const TOPOLOGIES: [&str; 5] = ["0", "000", "0011", "012", "01210"];

/// Small buffers, so that modest batches take several rounds.
pub fn builder(device: Device, topology: &str) -> GroupBuilder {
    let labels = |text: &str| {
        let text = text.as_bytes().to_vec();
        move |rank: usize| text[rank] as usize
    };
    let builder = Group::builder()
        .device(device)
        .timeout(Duration::from_secs(90))
        .buffer_bytes(64 << 10)
        .emulate_nodes(labels(topology));
    match topology.split_once('/') {
        Some((_, islands)) => builder.emulate_islands(labels(islands)),
        None => builder,
    }
}

/// Each thread drops its group when `body` ends, so that its peers learn of a failure.
pub fn on_threads<T: Send>(groups: Vec<Group>, body: impl Fn(&Group) -> T + Sync) -> Vec<T> {
    let body = &body;
    std::thread::scope(|scope| {
        let start = |group| scope.spawn(move || body(&group));
        let threads: Vec<_> = groups.into_iter().map(start).collect();
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes
            .map(|outcome| outcome.expect("a rank failed"))
            .collect()
    })
}

pub fn on_ranks<T: Send>(
    device: Device,
    topology: &str,
    body: impl Fn(&Group) -> T + Sync,
) -> Vec<T> {
    let ranks = topology.find('/').unwrap_or(topology.len());
    on_threads(builder(device, topology).threads(ranks).unwrap(), body)
}

/// Every layout that the group allows, in device and host memory.
pub fn placements(group: &Group) -> Vec<(Layout, Location)> {
    use Layout::*;
    let mut placements = Vec::new();
    for layout in [Continuous, Chunked, Distributed, Hierarchy] {
        for location in [Location::Device, Location::Host] {
            if layout.check(group, location).is_ok() {
                placements.push((layout, location));
            }
        }
    }
    placements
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

/// Ids whose frequency falls with their rank, which is scattered over the table.
pub fn zipf(seed: u64, rows: u64, count: usize) -> Vec<i64> {
    let mut random = fastrand::Rng::with_seed(seed);
    let draw = |_| {
        let rank = ((rows + 1) as f64).powf(random.f64()) as u64 - 1;
        (rank * 2654435761 % rows) as i64
    };
    (0..count).map(draw).collect()
}

pub fn sum(group: &Group, value: u64) -> u64 {
    let all = group.all_gather(&value.to_le_bytes()).unwrap();
    let decode = |bytes: Vec<u8>| u64::from_le_bytes(bytes.try_into().unwrap());
    all.into_iter().map(decode).sum()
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
    let paths = group.all_gather(own.path().to_str().unwrap().as_bytes());
    let of_rank_0 = String::from_utf8(paths.unwrap().remove(0)).unwrap();
    body(of_rank_0.into());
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
                if let Some(hook) = hook {
                    hook(span.metadata().name());
                }
            });
        }
    }
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Hooks)).unwrap();
}
