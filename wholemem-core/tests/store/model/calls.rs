//! Random gathers, pools and writes, in which one rank may make a mistake.

use super::Model;
use crate::pools::reference::Input;
use crate::support::*;
use std::collections::HashSet;
use wholemem_core::*;

const LONGEST_BATCH: usize = 3000;

#[derive(Clone, Copy, PartialEq)]
enum Gather {
    Wide,
    Narrow,
    OnDevice,
    Prefetch,
}

#[derive(Clone, Copy, PartialEq)]
enum Write {
    Scatter,
    Unique,
    Add,
    Step,
}

#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    BadId,
    /// The rows do not match the ids.
    WrongLength,
    /// The caller refuses the call, as the Python package does.
    Refusal,
}

#[derive(Clone, Copy)]
struct Fault {
    rank: usize,
    mistake: Mistake,
}

/// One rank's arguments.
#[derive(Clone, Default)]
struct Batch {
    ids: Vec<i64>,
    rows: Vec<f32>,
}

impl Model {
    pub fn call(&mut self) {
        match self.random.u8(..6) {
            0 | 1 => self.write(),
            2 => self.pool(),
            _ => self.gather(),
        }
    }

    fn pool(&mut self) {
        let pooling = self.random.choice([Pooling::Sum, Pooling::Mean]).unwrap();
        let size = self.random.choice([1, 8, 200]).unwrap();
        let prefetches = self.random.bool();
        let deferred = self.draw_deferred();
        let fault = self.draw_fault();
        let fault = fault.filter(|_| !self.table.layout().is_one_sided());
        let mut all = Vec::new();
        for _ in 0..self.group.size() {
            let ids = self.draw_ids(true);
            all.push(Input::divide(ids, size, false, &mut self.random));
        }
        if !self.works() {
            return;
        }
        let input = all.swap_remove(self.group.rank());
        let table = &self.table;
        let options = Options::default().padding(true).deferred(deferred);
        let mut rows = vec![0f32; input.ids.len() * table.dim()];
        table.gather_with(&input.ids, &mut rows, &options).unwrap();
        self.check_rows(&input.ids, &rows);

        let batch = Batch {
            ids: input.ids.clone(),
            rows: vec![f32::NAN; input.count() * table.dim()],
        };
        let outcome = self.attempt(batch, fault, |Batch { ids, mut rows }| {
            let mut offsets = input.offsets.clone();
            // A bad id comes with a row for a bag of its own.
            if ids.len() > input.ids.len() {
                offsets.push(ids.len() as i64);
            }
            let input = Input {
                ids,
                offsets,
                weights: None,
            };
            if !prefetches {
                table.pool_with(input.bags(), pooling, &mut rows, &options)?;
                return Ok(rows);
            }
            let out = DeviceBuffer::from_slice(&self.group, &rows)?;
            table
                .prefetch_pool(input, Input::bags, pooling, out, &options)?
                .wait()?
                .to_vec()
        });
        match fault {
            Some(fault) => Self::check_failure(outcome, fault),
            None => assert!(
                outcome.unwrap() == input.expected(table, &rows, pooling),
                "{table:?}"
            ),
        }
    }

    /// Whether this rank asks for a deferred call. Mostly all ranks or none do.
    fn draw_deferred(&mut self) -> bool {
        let deferred = self.random.bool();
        deferred != (self.sometimes_a_rank(6) == Some(self.group.rank()))
    }

    /// The outcome of a call, with the error that any rank's deferred call has left. A rank that
    /// only serves hears of it in the barrier.
    fn settle<T>(&self, outcome: Result<T>, fault: Option<Fault>) -> Result<T> {
        let value = outcome?;
        if fault.is_some() {
            self.group.barrier()?;
        }
        Ok(value)
    }

    fn draw_fault(&mut self) -> Option<Fault> {
        let rank = self.sometimes_a_rank(6)?;
        let mistakes = [Mistake::BadId, Mistake::WrongLength, Mistake::Refusal];
        let mistake = self.random.choice(mistakes)?;
        Some(Fault { rank, mistake })
    }

    fn draw_ids(&mut self, padding: bool) -> Vec<i64> {
        let random = &mut self.random;
        let rows = self.table.rows();
        let limit = random.choice([1, 10, 200, LONGEST_BATCH]).unwrap();
        let len = random.usize(..limit);
        let mut ids = match random.bool() {
            true => zipf(random.u64(..), rows, len),
            false => (0..len).map(|_| random.u64(..rows) as i64).collect(),
        };
        for id in &mut ids {
            if padding && random.u8(..8) == 0 {
                *id = -1 - *id;
            }
        }
        ids
    }

    /// Makes this rank's `call`, with its mistake if the fault is its own.
    fn attempt<T>(
        &self,
        mut batch: Batch,
        fault: Option<Fault>,
        call: impl FnOnce(Batch) -> Result<T>,
    ) -> Result<T> {
        let own = fault.filter(|fault| fault.rank == self.group.rank());
        match own.map(|fault| fault.mistake) {
            Some(Mistake::BadId) => {
                batch.ids.push(self.table.rows() as i64);
                batch.rows.extend(vec![0.0; self.table.dim()]);
            }
            Some(Mistake::WrongLength) => batch.rows.push(0.0),
            Some(Mistake::Refusal) => {
                let error = Error::new(ErrorKind::InvalidInput, "a refusal");
                return Err(self.group.refuse(error));
            }
            None => {}
        }
        self.settle(call(batch), fault)
    }

    #[track_caller]
    fn check_failure<T>(outcome: Result<T>, fault: Fault) {
        let Err(error) = outcome else {
            panic!("the mistake of rank {} went unnoticed", fault.rank)
        };
        let kind = match fault.mistake {
            Mistake::BadId => ErrorKind::OutOfRange,
            Mistake::WrongLength | Mistake::Refusal => ErrorKind::InvalidInput,
        };
        assert!(
            error.kind() == kind && error.rank() == Some(fault.rank),
            "{error}"
        );
    }

    pub fn gather(&mut self) {
        use Gather::*;
        let padding = self.random.bool();
        let deferred = self.draw_deferred();
        let how = self
            .random
            .choice([Wide, Narrow, OnDevice, Prefetch])
            .unwrap();
        let fault = self
            .draw_fault()
            .filter(|_| !self.table.layout().is_one_sided());
        let mut all: Vec<_> = (0..self.group.size())
            .map(|_| self.draw_ids(padding))
            .collect();
        if !self.works() {
            return;
        }
        let ids = all.swap_remove(self.group.rank());
        let batch = Batch {
            rows: vec![-1.0; ids.len() * self.table.dim()],
            ids: ids.clone(),
        };
        let options = Options::default().padding(padding).deferred(deferred);
        let outcome = self.attempt(batch, fault, |batch| self.gather_as(how, batch, &options));
        match fault {
            Some(fault) => Self::check_failure(outcome, fault),
            None => self.check_rows(&ids, &outcome.unwrap()),
        }
    }

    fn gather_as(&self, how: Gather, batch: Batch, options: &Options) -> Result<Vec<f32>> {
        let table = &self.table;
        let Batch { ids, mut rows } = batch;
        match how {
            Gather::Wide => table.gather_with(&ids, &mut rows, options)?,
            Gather::Narrow => {
                let ids: Vec<i32> = ids.iter().map(|&id| id as i32).collect();
                table.gather_with(&ids, &mut rows, options)?;
            }
            Gather::OnDevice | Gather::Prefetch => {
                let ids = DeviceBuffer::from_slice(&self.group, &ids).unwrap();
                let mut out = DeviceBuffer::from_slice(&self.group, &rows).unwrap();
                if how == Gather::OnDevice {
                    table.gather_with(&ids, &mut out, options)?;
                } else {
                    out = table.prefetch_with(ids, out, options)?.wait()?;
                }
                rows = out.to_vec().unwrap();
            }
        }
        Ok(rows)
    }

    fn write(&mut self) {
        use Write::*;
        let padding = self.random.bool();
        let deferred = self.draw_deferred();
        let on_device = self.random.bool();
        let how = match self.random.choice([Scatter, Unique, Add, Step]).unwrap() {
            Step if self.optimizer.is_none() => Add,
            how => how,
        };
        let fault = self.draw_fault();
        let mut own = Batch::default();
        let mut seen = HashSet::new();
        for rank in self.working.clone() {
            let mut ids = self.draw_ids(padding);
            if how == Unique {
                ids.retain(|&id| seen.insert(id));
            }
            let len = ids.len() * self.table.dim();
            let rows = (0..len).map(|_| self.random.i8(..) as f32).collect();
            let batch = Batch { ids, rows };
            if fault.is_none() {
                self.write_plain(how, &batch);
            }
            if rank == self.group.rank() {
                own = batch;
            }
        }
        if !self.works() {
            return;
        }
        let options = Options::default()
            .padding(padding)
            .unique(how == Unique)
            .deferred(deferred);
        let outcome = self.attempt(own, fault, |batch| {
            if !on_device {
                return self.write_as(how, (&batch.ids).into(), (&batch.rows).into(), &options);
            }
            let ids = DeviceBuffer::from_slice(&self.group, &batch.ids).unwrap();
            let rows = DeviceBuffer::from_slice(&self.group, &batch.rows).unwrap();
            self.write_as(how, (&ids).into(), (&rows).into(), &options)
        });
        match fault {
            Some(fault) => Self::check_failure(outcome, fault),
            None => outcome.unwrap(),
        }
    }

    fn write_as(&self, how: Write, ids: Array, rows: Array, options: &Options) -> Result<()> {
        match (how, &self.optimizer) {
            (Write::Scatter | Write::Unique, _) => self.table.scatter_with(ids, rows, options),
            (Write::Step, Some(sgd)) => sgd.step_with(ids, rows, &Step::new(1.0), options),
            _ => self.table.scatter_add_with(ids, rows, options),
        }
    }

    fn write_plain(&mut self, how: Write, batch: &Batch) {
        let dim = self.table.dim();
        for (&id, row) in batch.ids.iter().zip(batch.rows.chunks(dim)) {
            let Ok(id) = usize::try_from(id) else {
                continue;
            };
            for (old, new) in self.plain[id * dim..].iter_mut().zip(row) {
                match how {
                    Write::Scatter | Write::Unique => *old = *new,
                    Write::Add => *old += new,
                    Write::Step => *old -= new,
                }
            }
        }
    }
}
