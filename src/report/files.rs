//! The files of a report on the local disk.
//!
//! Runs may share a directory. Each run writes its findings through its own file descriptors, to inodes that it
//! created, and changes directory entries only while it holds a lock on the directory.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::file_names::{CSV_FILE, FINDINGS_FILE, HTML_FILE, REPORT_FILE};
use super::format::csv;
use crate::model::finding::Finding;

const BUFFER_BYTES: usize = 64 << 10;
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct LocalFiles {
    pub path: PathBuf,
    ndjson_writer: BufWriter<File>,
    csv_writer: ::csv::Writer<File>,
}

/// Released on drop. It has no effect on a file system that cannot lock a directory.
pub struct DirectoryLock {
    _directory: Option<File>,
}

impl DirectoryLock {
    pub fn acquire(path: &Path) -> Self {
        let (directory, deadline) = (File::open(path).ok(), Instant::now() + LOCK_TIMEOUT);
        while let Some(Err(TryLockError::WouldBlock)) = directory.as_ref().map(File::try_lock) {
            if Instant::now() > deadline {
                tracing::warn!(
                    "another process has locked {} for {LOCK_TIMEOUT:?}, so the report is written without the lock",
                    path.display()
                );
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Self { _directory: directory }
    }
}

impl LocalFiles {
    pub fn create(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let _lock = DirectoryLock::acquire(path);
        // An earlier run's verdict must not remain next to this run's findings, even if this run is killed.
        [REPORT_FILE, HTML_FILE, FINDINGS_FILE, CSV_FILE]
            .iter()
            .try_for_each(|name| remove_if_present(&path.join(name)))?;
        let create = |name| File::options().read(true).append(true).create(true).open(path.join(name));
        let mut csv_writer =
            ::csv::WriterBuilder::new().buffer_capacity(BUFFER_BYTES).from_writer(create(CSV_FILE)?);
        csv_writer.write_record(csv::HEADER)?;
        csv_writer.flush()?;
        Ok(Self {
            path: path.to_owned(),
            ndjson_writer: BufWriter::with_capacity(BUFFER_BYTES, create(FINDINGS_FILE)?),
            csv_writer,
        })
    }

    /// Flushes, so that the findings survive if the run is killed.
    pub fn append(&mut self, findings: &[Finding]) -> io::Result<()> {
        for finding in findings {
            serde_json::to_writer(&mut self.ndjson_writer, finding)?;
            self.ndjson_writer.write_all(b"\n")?;
            self.csv_writer.write_record(csv::format_row(finding))?;
        }
        self.ndjson_writer.flush().and(self.csv_writer.flush())
    }

    /// Returns the name and a rewound descriptor of each of this run's two findings files.
    pub fn open_findings(&self) -> io::Result<[(&'static str, File); 2]> {
        let reopen = |file: &File| file.try_clone().and_then(|mut file| file.rewind().map(|()| file));
        Ok([
            (FINDINGS_FILE, reopen(self.ndjson_writer.get_ref())?),
            (CSV_FILE, reopen(self.csv_writer.get_ref())?),
        ])
    }

    /// Makes the findings durable, restores them if another run has replaced them, and then writes each of
    /// `files` atomically, in order.
    pub fn finish(&self, _lock: &DirectoryLock, files: &[(&str, String)]) -> io::Result<()> {
        remove_if_present(&self.path.join(REPORT_FILE))?;
        for (name, file) in self.open_findings()? {
            let own = file.metadata()?;
            match fs::metadata(self.path.join(name)) {
                Ok(linked) if (linked.dev(), linked.ino()) == (own.dev(), own.ino()) => file.sync_all()?,
                _ => self.replace_file(name, file)?,
            }
        }
        files.iter().try_for_each(|(name, content)| self.replace_file(name, content.as_bytes()))
    }

    fn replace_file(&self, name: &str, mut content: impl Read) -> io::Result<()> {
        // The default mode is 0600. With 0666 the umask applies, so a web server or node_exporter can read the file.
        let mut file =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(&self.path)?;
        io::copy(&mut content, &mut file)?;
        file.as_file().sync_all()?;
        file.persist(self.path.join(name))?;
        Ok(())
    }
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
