//! The optimizers' formulas, against which `step` verifies its rows.
//!
//! Every gradient is 1, so all columns of a row move alike, and one number stands for the row.

use std::collections::HashMap;
use wholemem_core::Method;

pub const LR: f64 = 0.25;

#[derive(Default)]
struct RowState {
    /// What has been added to the row's first values.
    change: f64,
    first_moment: f64,
    second_moment: f64,
    steps: f64,
}

impl RowState {
    fn step(&mut self, method: Method, gradient: f64) {
        self.steps += 1.0;
        let square = gradient * gradient;
        let update = match method {
            Method::Sgd => gradient,
            Method::Adagrad => {
                self.second_moment += square;
                gradient / self.second_moment.sqrt()
            }
            Method::RmsProp => {
                self.second_moment = 0.99 * self.second_moment + 0.01 * square;
                gradient / self.second_moment.sqrt()
            }
            // Without weight decay, AdamW is Adam.
            _ => {
                self.first_moment = 0.9 * self.first_moment + 0.1 * gradient;
                self.second_moment = 0.999 * self.second_moment + 0.001 * square;
                let first = self.first_moment / (1.0 - 0.9f64.powf(self.steps));
                let second = self.second_moment / (1.0 - 0.999f64.powf(self.steps));
                first / second.sqrt()
            }
        };
        self.change -= LR * update;
    }
}

pub struct ReferenceOptimizer {
    method: Method,
    /// The rows that have been stepped, by id.
    rows: HashMap<i64, RowState>,
}

impl ReferenceOptimizer {
    pub fn new(method: Method) -> Self {
        Self {
            method,
            rows: HashMap::new(),
        }
    }

    /// One step, for the `ids` of all ranks.
    pub fn step(&mut self, ids: &[i64]) {
        let mut gradients = HashMap::<i64, f64>::new();
        for &id in ids {
            *gradients.entry(id).or_default() += 1.0;
        }
        for (id, gradient) in gradients {
            self.rows.entry(id).or_default().step(self.method, gradient);
        }
    }

    /// What the steps have added to the row `id`, which must have been in one of them.
    pub fn change(&self, id: i64) -> f64 {
        self.rows[&id].change
    }
}
