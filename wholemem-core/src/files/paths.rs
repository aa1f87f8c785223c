//! From what the user gives to a list of files: globs, folders of Parquet parts, and numbered parts.

use super::at;
use super::format::Format;
use super::replace::is_partial;
use crate::{ErrorKind, Result};
use glob::{MatchOptions, Pattern};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use wholemem_comm::{Context, ensure, error};

/// What Spark and Dask leave beside the parts of a data set.
const MARKERS: [&str; 3] = ["_SUCCESS", "_metadata", "_common_metadata"];

/// A file, and whether it lies in a folder of Parquet parts.
pub(super) struct Found {
    pub path: PathBuf,
    pub in_dataset: bool,
}

/// The files of `paths`, in order.
pub(super) fn expand(paths: &[PathBuf], format: Option<&str>) -> Result<Vec<Found>> {
    let mut found = Vec::new();
    for path in paths {
        for path in matches(path)? {
            if path.is_dir() {
                let parts = dataset(&path, format)?;
                found.extend(parts.into_iter().map(|path| Found { path, in_dataset: true }));
            } else {
                found.push(Found { path, in_dataset: false });
            }
        }
    }
    for set in numbered_sets(found.iter().map(|found| found.path.as_path()))? {
        set.check_as_listed()?;
    }
    Ok(found)
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn sort_naturally(paths: &mut [PathBuf]) {
    paths.sort_by(|a, b| natord::compare(&a.to_string_lossy(), &b.to_string_lossy()));
}

/// `path` itself, unless it is a glob.
fn matches(path: &Path) -> Result<Vec<PathBuf>> {
    let Some(given) = path.to_str().filter(|text| text.contains(['*', '?', '[']) && !path.exists()) else {
        return Ok(vec![path.into()]);
    };
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let matches_any =
        |pattern: &String| glob::glob_with(pattern, options).is_ok_and(|mut all| all.next().is_some());
    // Real names have brackets too, so each component is first tried as it is written.
    let mut pattern = String::new();
    for component in given.split_inclusive('/') {
        let plain_brackets: String = component
            .chars()
            .map(|c| if c == '[' || c == ']' { format!("[{c}]") } else { c.into() })
            .collect();
        let literal =
            [Pattern::escape(component), plain_brackets].map(|escaped| format!("{pattern}{escaped}"));
        pattern = literal.into_iter().find(matches_any).unwrap_or(pattern + component);
    }
    let all = glob::glob_with(&pattern, options).context(ErrorKind::InvalidInput, given)?;
    let mut paths = all.collect::<Result<Vec<_>, _>>().context(ErrorKind::Io, given)?;
    paths.retain(|path| !is_partial(&name_of(path)) && !MARKERS.contains(&name_of(path).as_str()));
    ensure!(!paths.is_empty(), Io, "{given}: no file matches");
    sort_naturally(&mut paths);
    // Without a star, the glob spells out which parts it wants.
    if name_of(path).contains('*') {
        for set in numbered_sets(paths.iter().map(PathBuf::as_path))? {
            set.check_complete()?;
        }
    }
    Ok(paths)
}

/// The parts in a folder that stands for one Parquet file.
fn dataset(folder: &Path, format: Option<&str>) -> Result<Vec<PathBuf>> {
    let shown = folder.display();
    let is_checkpoint = folder.join(crate::checkpoint::MANIFEST).exists();
    ensure!(
        !is_checkpoint,
        InvalidInput,
        "{shown} is a checkpoint: load it as one, in Python with Table.load"
    );
    let unfinished = folder.join("_temporary").exists();
    ensure!(!unfinished, Io, "{shown} holds _temporary, so the job that writes it has not finished");
    let entries = at(folder, folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>))?;
    let mut parts: Vec<PathBuf> = entries.iter().map(|entry| entry.path()).collect();
    parts.retain(|path| !name_of(path).starts_with(['.', '_']));
    sort_naturally(&mut parts);
    let is_parquet = |path: &Path| Format::of(path, format).is_ok_and(|format| format == Format::Parquet);
    ensure!(
        is_parquet(folder) || (!parts.is_empty() && parts.iter().all(|part| is_parquet(part))),
        InvalidInput,
        "{shown} is a folder, and not one of Parquet parts: give a file, or a glob of files"
    );
    if let Some(inner) = parts.iter().find(|part| part.is_dir()) {
        return Err(error!(
            InvalidInput,
            "{shown} holds the folder {}, as a partitioned data set does, whose rows are no longer in their \
             order: sort them by id and write them without partitions",
            name_of(inner)
        ));
    }
    ensure!(!parts.is_empty(), Io, "{shown} holds no Parquet part");
    numbered_sets(parts.iter().map(PathBuf::as_path))?.iter().try_for_each(NumberedSet::check_complete)?;
    Ok(parts)
}

/// Files that are named `x_part_3_of_8`, as WholeGraph does, or `x-00003-of-00008`, with any ending.
struct NumberedSet<'a> {
    prefix: &'a str,
    /// What stands between the two numbers.
    link: &'static str,
    /// The number of parts, as it is written.
    count: &'a str,
    ending: &'a str,
    /// The numbers of the files, in their order.
    numbers: Vec<u64>,
}

impl<'a> NumberedSet<'a> {
    fn of(path: &'a Path) -> Option<Self> {
        let is_digit = |c: char| c.is_ascii_digit();
        [("_part_", "_of_"), ("-", "-of-")].into_iter().find_map(|(lead, link)| {
            let (head, tail) = path.to_str()?.rsplit_once(link)?;
            let prefix = head.trim_end_matches(is_digit);
            let ending = tail.trim_start_matches(is_digit);
            let count = &tail[..tail.len() - ending.len()];
            let numbers = vec![head[prefix.len()..].parse().ok()?];
            let numbered = prefix.ends_with(lead) && count.parse::<u64>().is_ok() && !ending.contains('/');
            numbered.then_some(Self { prefix, link, count, ending, numbers })
        })
    }

    fn name(&self, number: u64) -> String {
        let Self { prefix, link, count, ending, .. } = self;
        let width = if *link == "-of-" { count.len() } else { 0 };
        format!("{prefix}{number:0width$}{link}{count}{ending}")
    }

    fn missing(&self, number: u64) -> crate::Error {
        error!(Io, "{} is missing, so the rows of later parts would get other ids", self.name(number))
    }

    fn check_complete(&self) -> Result<()> {
        let count: u64 = self.count.parse().unwrap_or(0);
        let given: BTreeSet<u64> = self.numbers.iter().copied().collect();
        // Some writers count from 1.
        let first = u64::from(given.contains(&count) && !given.contains(&0));
        match (first..count.saturating_add(first)).find(|number| !given.contains(number)) {
            Some(number) if !Path::new(&self.name(number)).exists() => Err(self.missing(number)),
            _ => Ok(()),
        }
    }

    /// A list may choose parts, and their order. It is refused where it looks like a glob that went wrong.
    fn check_as_listed(&self) -> Result<()> {
        let sorted_as_text = self.numbers.is_sorted_by_key(|&number| self.name(number));
        ensure!(
            self.numbers.is_sorted() || !sorted_as_text || self.numbers.len() < 3,
            InvalidInput,
            "the parts of {}* are sorted as text, which puts 10 before 2: list them by number, or give the glob",
            self.prefix
        );
        let mut gaps = self.numbers.windows(2).filter(|pair| pair[1].saturating_sub(pair[0]) > 1);
        match gaps.find(|pair| !Path::new(&self.name(pair[0] + 1)).exists()) {
            Some(pair) => Err(self.missing(pair[0] + 1)),
            None => Ok(()),
        }
    }
}

/// The sets among `paths`: one for each prefix.
fn numbered_sets<'a>(paths: impl Iterator<Item = &'a Path>) -> Result<Vec<NumberedSet<'a>>> {
    let mut sets = BTreeMap::<&str, NumberedSet>::new();
    for part in paths.filter_map(NumberedSet::of) {
        let Some(set) = sets.get_mut(part.prefix) else {
            sets.insert(part.prefix, part);
            continue;
        };
        // Some writers end each name with a hash of the file.
        let alike = set.count == part.count && (set.ending == part.ending || part.ending.starts_with('-'));
        ensure!(
            alike,
            InvalidInput,
            "{} and {} belong to different sets of parts: choose one set",
            set.name(set.numbers[0]),
            part.name(part.numbers[0])
        );
        set.numbers.extend(part.numbers);
    }
    Ok(sets.into_values().collect())
}
