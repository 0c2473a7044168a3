package safepath

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// bufferSize is how much of a directory's listing is read at a time.
const bufferSize = 4096

// A dirReader lists an open directory. Unlike with os.File, the listing can be resumed on another file descriptor.
type dirReader struct {
	*os.File
	depth          int
	buffer, unread []byte
	// offset is where unread begins, and taken is the name before it.
	offset int64
	taken  string
}

// A direntPos identifies a directory entry without storing its name.
type direntPos struct {
	// offset is the entry's place in the listing, as the file system numbers it.
	offset int64
	inode  uint64
}

// The fields of a record of getdents(2).
const (
	inodeAt  = unsafe.Offsetof(unix.Dirent{}.Ino)
	nextAt   = unsafe.Offsetof(unix.Dirent{}.Off)
	lengthAt = unsafe.Offsetof(unix.Dirent{}.Reclen)
	nameAt   = unsafe.Offsetof(unix.Dirent{}.Name)
)

// peek returns the position of the next entry, or io.EOF.
func (f *dirReader) peek() (direntPos, error) {
	for {
		if len(f.unread) == 0 {
			n, err := unix.Getdents(fd(f.File), f.buffer)
			switch {
			case errors.Is(err, unix.EINTR):
				continue
			case n == 0 || errors.Is(err, fs.ErrNotExist):
				return direntPos{}, io.EOF
			case err != nil:
				return direntPos{}, &fs.PathError{Op: "list", Path: Path(f.File), Err: err}
			}
			f.unread = f.buffer[:n]
		}
		if name := f.name(); string(name) != "." && string(name) != ".." {
			return direntPos{f.offset, binary.NativeEndian.Uint64(f.unread[inodeAt:])}, nil
		}
		f.take()
	}
}

func (f *dirReader) name() []byte {
	name, _, _ := bytes.Cut(f.unread[nameAt:], []byte{0})
	return name
}

// take moves past the entry that peek found.
func (f *dirReader) take() {
	f.taken, f.offset = string(f.name()), int64(binary.NativeEndian.Uint64(f.unread[nextAt:]))
	f.unread = f.unread[binary.NativeEndian.Uint16(f.unread[lengthAt:]):]
}

// resume seeks to a position in a directory that was just opened, and takes the entry if it is still there.
func (f *dirReader) resume(at direntPos) (found bool, _ error) {
	if _, err := unix.Seek(fd(f.File), at.offset, io.SeekStart); err != nil {
		return false, &fs.PathError{Op: "seek", Path: Path(f.File), Err: err}
	}
	f.offset = at.offset
	next, err := f.peek()
	if found = err == nil && next.inode == at.inode; found {
		f.take()
	} else if errors.Is(err, io.EOF) {
		return false, nil
	}
	return found, err
}

// rewind lists the directory from its start. It opens the directory anew: on ext4,
// one that was first read at its end shows nothing after a seek to 0.
func (f *dirReader) rewind() error {
	file, err := openDir(f.File, ".")
	if err == nil {
		discard(f.File)
		f.File, f.unread, f.offset = file, nil, 0
	}
	return err
}

func openDir(dir *os.File, name string) (*os.File, error) {
	return openEntry(dir, name, unix.O_RDONLY|unix.O_DIRECTORY)
}
