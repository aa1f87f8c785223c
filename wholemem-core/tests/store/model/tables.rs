//! Tables with random settings.

use super::Model;
use crate::support::*;
use fastrand::Rng;
use wholemem_core::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Travel {
    AtRandom,
    /// With a wire type and a cache, and too large for one round.
    RoundedAndCached,
}

impl Model {
    pub fn new(group: &Group, placement: (Layout, Location), seed: u64, travel: Travel) -> Self {
        let (layout, location) = placement;
        let random = &mut Rng::with_seed(seed);
        let mut rows = match random.u8(..3) {
            0 => random.u64(1..4),
            1 => random.u64(4..200),
            _ => random.u64(200..5000),
        };
        let mut dim = random.choice([1, 2, 3, 4, 7, 16, 33, 100]).unwrap();
        let other_dtype = random.choice([DType::F64, DType::I32, DType::I64]).unwrap();
        let mut dtype = random.choice([DType::F32, other_dtype]).unwrap();
        let rounded = travel == Travel::RoundedAndCached;
        if rounded {
            rows = random.u64(4000..5000);
            dim = 33;
            dtype = DType::F32;
        }
        let plain = ramp((rows * dim) as usize);
        let mut builder = TableBuilder::from_array(&[rows, dim], &plain)
            .dtype(dtype)
            .layout(layout)
            .location(location)
            .partition(random_partition(random, rows, group.size(), layout));
        let can_write_back =
            !layout.is_one_sided() && location == Location::Host && dtype == DType::F32;
        match random.u8(..5) {
            ..3 if can_write_back && !rounded && random.bool() => {
                builder = builder.cache(random_cache(random, rows).write_back(true));
            }
            choice if choice < 2 || rounded => builder = builder.cache(random_cache(random, rows)),
            2 if layout == Layout::Distributed => builder = builder.dedup(false),
            _ => {}
        }
        let mut wire = None;
        if dtype == DType::F32 && (rounded || random.u8(..3) == 0) {
            wire = random.choice([DType::F16, DType::BF16]);
            builder = builder.wire(wire.unwrap());
        }
        let table = builder.build(group).unwrap();
        let trainable = dtype == DType::F32;
        Self {
            group: group.clone(),
            optimizer: trainable.then(|| Optimizer::new(&table, Method::Sgd).unwrap()),
            table,
            wire,
            plain,
            random: random.fork(),
            working: (0..group.size()).collect(),
        }
    }
}

fn random_partition(random: &mut Rng, rows: u64, ranks: usize, layout: Layout) -> Partition {
    match random.u8(..3) {
        0 => {
            let mut cuts = vec![0, rows];
            cuts.extend((1..ranks).map(|_| random.u64(..=rows)));
            cuts.sort_unstable();
            Partition::Counts(cuts.windows(2).map(|pair| pair[1] - pair[0]).collect())
        }
        1 if layout != Layout::Continuous => Partition::RoundRobin(random.u64(1..9)),
        _ => Partition::Even,
    }
}

fn random_cache(random: &mut Rng, rows: u64) -> Cache {
    let cache = Cache::ratio(random.f64()).private(random.bool());
    if random.bool() {
        return cache;
    }
    cache.hotness(Vec::from_iter((0..rows).map(|_| random.u8(..9) as f32)))
}
