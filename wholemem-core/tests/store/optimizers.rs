//! Optimizers against their formulas in f64.

use crate::support::*;
use std::collections::BTreeMap;
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    every_method_follows_its_formula,
    small_updates_to_16_bits_add_up,
    bad_steps_are_refused
];
pub const WHOLE: crate::Whole = crate::cases![
    gradients_are_summed_before_the_one_update,
    the_same_input_gives_the_same_bits
];

const LR: f64 = 0.01;
const WEIGHT_DECAY: f64 = 0.1;
const EPS: f64 = 1e-8;

/// `len` random ids, and a row of gradients for each.
pub fn batch(seed: u64, rows: u64, len: usize, dim: usize) -> (Vec<i64>, Vec<f32>) {
    let ids = zipf(seed, rows, len);
    let mut random = fastrand::Rng::with_seed(seed);
    let gradients = (0..len * dim).map(|_| random.f32() - 0.4).collect();
    (ids, gradients)
}

/// One element of a table, with its optimizer state.
#[derive(Default)]
struct Parameter {
    weight: f64,
    first_moment: f64,
    second_moment: f64,
    steps: f64,
}

impl Parameter {
    fn step(&mut self, method: Method, mut gradient: f64) {
        self.steps += 1.0;
        if method == Method::AdamW {
            self.weight *= 1.0 - LR * WEIGHT_DECAY;
        } else {
            gradient += WEIGHT_DECAY * self.weight;
        }
        let square = gradient * gradient;
        let update = match method {
            Method::Sgd => gradient,
            Method::Adagrad => {
                self.second_moment += square;
                gradient / (self.second_moment.sqrt() + EPS)
            }
            Method::RmsProp => {
                self.second_moment = 0.99 * self.second_moment + 0.01 * square;
                gradient / (self.second_moment.sqrt() + EPS)
            }
            _ => {
                self.first_moment = 0.9 * self.first_moment + 0.1 * gradient;
                self.second_moment = 0.999 * self.second_moment + 0.001 * square;
                let first = self.first_moment / (1.0 - 0.9f64.powf(self.steps));
                let second = self.second_moment / (1.0 - 0.999f64.powf(self.steps));
                first / (second.sqrt() + EPS)
            }
        };
        self.weight -= LR * update;
    }
}

/// The summed gradient of each element that the batches touch, by its index in the table.
fn sum_gradients(batches: &[(Vec<i64>, Vec<f32>)], dim: usize) -> BTreeMap<usize, f64> {
    let mut sums = BTreeMap::new();
    for (ids, gradients) in batches {
        for (&id, row) in ids.iter().zip(gradients.chunks(dim)) {
            for (column, &gradient) in row.iter().enumerate() {
                *sums.entry(id as usize * dim + column).or_default() += gradient as f64;
            }
        }
    }
    sums
}

fn every_method_follows_its_formula(group: &Group) {
    let methods = [
        Method::Sgd,
        Method::Adam,
        Method::AdamW,
        Method::Adagrad,
        Method::RmsProp,
    ];
    let dims = [8, 5, 2];
    for (turn, (layout, location)) in placements(group).into_iter().cycle().take(10).enumerate() {
        let partition = if turn % 2 == 1 && layout != Layout::Continuous {
            Partition::RoundRobin(7)
        } else {
            Partition::Even
        };
        let table = TableBuilder::new(&[300, dims[turn % dims.len()]], DType::F32)
            .layout(layout)
            .location(location)
            .partition(partition)
            .build(group)
            .unwrap();
        table.fill_normal(1, 0.0, 1.0).unwrap();
        check_against_formula(&table, methods[turn % methods.len()]);
    }
}

fn check_against_formula(table: &Table, method: Method) {
    let group = table.group();
    let optimizer = Optimizer::new(table, method).unwrap();
    let mut step = Step::new(LR as f32);
    step.weight_decay = WEIGHT_DECAY as f32;
    let mut reference = Vec::new();
    for weight in read_all::<f64>(table) {
        reference.push(Parameter {
            weight,
            ..Parameter::default()
        });
    }

    // In the last batch, one id comes thousands of times.
    for (round, len) in [40, 0, 300, 20_000 / group.size()].into_iter().enumerate() {
        let batches: Vec<_> = (0..group.size())
            .map(|rank| batch((9 * round + rank) as u64, table.rows(), len, table.dim()))
            .collect();
        for (index, gradient) in sum_gradients(&batches, table.dim()) {
            reference[index].step(method, gradient);
        }
        let (ids, gradients) = &batches[group.rank()];
        let gradients = DeviceBuffer::from_slice(group, gradients).unwrap();
        optimizer.step(ids, &gradients, &step).unwrap();
    }

    for (weight, expected) in read_all::<f64>(table).into_iter().zip(reference) {
        let error = (weight - expected.weight).abs();
        assert!(error < 2e-5, "{method} on {table:?} is off by {error}");
    }
}

fn small_updates_to_16_bits_add_up(group: &Group) {
    // Only rank 0 has a gradient.
    let ids: &[i32] = if group.rank() == 0 { &[0] } else { &[] };
    for dtype in [DType::BF16, DType::F16] {
        let table = TableBuilder::from_array(&[1, 1024], &[1f32; 1024])
            .dtype(dtype)
            .build(group)
            .unwrap();
        let optimizer = Optimizer::new(&table, Method::Sgd).unwrap();
        let step = |gradient: f32, lr: f32| {
            let gradients = vec![gradient; 1024 * ids.len()];
            optimizer.step(ids, &gradients, &Step::new(lr)).unwrap();
        };

        step(0.5, 0.5);
        assert_eq!(read_all::<f32>(&table), [0.75; 1024]);

        for _ in 0..100 {
            step(1.0, 1e-4);
        }
        let mean = read_all::<f32>(&table).iter().sum::<f32>() / 1024.0;
        assert!((mean - 0.74).abs() < 1e-3, "{dtype} reached {mean}");
    }
}

fn bad_steps_are_refused(group: &Group) {
    let table = |dtype| TableBuilder::new(&[4], dtype).build(group).unwrap();
    let on_integers = Optimizer::new(&table(DType::I32), Method::Sgd);
    fails(on_integers, InvalidInput, &["int32"]);

    let optimizer = Optimizer::new(&table(DType::F32), Method::Adam).unwrap();
    let nan_lr = optimizer.step(&[0], &[1f32], &Step::new(f32::NAN));
    fails(nan_lr, InvalidInput, &["lr"]);
    let bad_id = optimizer.step(&[0, 4], &[1f32; 2], &Step::new(0.1));
    fails(bad_id, OutOfRange, &["id 4"]);
    if group.size() > 1 {
        let lr = if group.rank() == 0 { 0.5 } else { 1.5 };
        let unequal_lrs = optimizer.step(&[0], &[1f32], &Step::new(lr));
        fails(unequal_lrs, Mismatch, &["lr 0.5", "lr 1.5"]);
    }

    // The state is still as it began.
    let last_state = optimizer.states().last().unwrap().1;
    assert_eq!(read_all::<f32>(last_state), [1.0; 8]);
}

fn gradients_are_summed_before_the_one_update(device: Device) {
    for nodes in ["00", "01"] {
        on_ranks(device, nodes, |group| {
            let gradients = match group.rank() {
                0 => vec![1f32, 2.0],
                _ => vec![4.0],
            };
            let ids = vec![3; gradients.len()];
            for table in tables(group, || TableBuilder::from_array(&[5], &[1f32; 5])) {
                let optimizer = Optimizer::new(&table, Method::Sgd).unwrap();
                optimizer.step(&ids, &gradients, &Step::new(0.1)).unwrap();
                let expected = [1.0, 1.0, 1.0, 1.0 - 0.1 * 7.0, 1.0];
                assert_eq!(read_all::<f32>(&table), expected);
            }
        });
    }
}

/// The weights of a random table after `steps` steps of Adam.
fn train(device: Device, nodes: &str, steps: u64) -> Vec<f32> {
    let mut weights_by_rank = on_ranks(device, nodes, |group| {
        let table = TableBuilder::new(&[500, 12], DType::F32)
            .layout(Layout::Hierarchy)
            .partition(Partition::RoundRobin(3))
            .build(group)
            .unwrap();
        table.fill_normal(7, 0.0, 1.0).unwrap();
        let optimizer = Optimizer::new(&table, Method::Adam).unwrap();
        for step in 0..steps {
            let (ids, gradients) = batch(10 * step + group.rank() as u64, 500, 9000, 12);
            optimizer.step(&ids, &gradients, &Step::new(0.1)).unwrap();
        }
        read_all::<f32>(&table)
    });
    weights_by_rank.remove(0)
}

fn the_same_input_gives_the_same_bits(device: Device) {
    assert!(train(device, "0011", 3) == train(device, "0011", 3));

    // The initial weights do not depend on the ranks.
    let initial = train(device, "0", 0);
    assert!(initial == train(device, "012", 0));
    let variance = initial.iter().map(|x| x * x).sum::<f32>() / initial.len() as f32;
    assert!((variance - 1.0).abs() < 0.1);
}
