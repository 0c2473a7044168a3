package safepath

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"math/bits"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// openFolders is how many of the innermost folders a cursor keeps open.
	openFolders = 4
	// bufferSize is how much of a folder's listing is read at a time.
	bufferSize = 4096
)

// A cursor is a position in a tree of folders that a pod may be changing. It holds
// a fixed number of descriptors, and 16 bytes for each level, but no path. It
// returns to a folder that it has closed through "..", and checks that this is
// the folder that it came from.
type cursor struct {
	root *os.File
	// levels leads from the root to the current folder, and open are the last few of them.
	levels []level
	open   []*folder
}

type level struct {
	id uint64
	// offset is where the folder's listing goes on, as the file system numbers it.
	offset int64
}

// A folder is open for listing.
type folder struct {
	*os.File
	device, id     uint64
	buffer, unread []byte
}

// fileID tells the folders of one mount apart. Those of btrfs can differ in their device alone.
func fileID(device, inode uint64) uint64 { return bits.Reverse64(device) ^ inode }

func openFolder(dir *os.File, name string) (*folder, error) {
	file, err := openEntry(dir, name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd(file), &stat); err != nil {
		discard(file)
		return nil, err
	}
	return &folder{File: file, device: stat.Dev, id: fileID(stat.Dev, stat.Ino)}, nil
}

// An entry is one record of getdents(2).
type entry struct {
	inode  uint64
	offset int64
	name   string
}

// read returns the folder's next entry, or io.EOF.
func (f *folder) read() (entry, error) {
	const nameAt = unsafe.Offsetof(unix.Dirent{}.Name)
	for {
		if len(f.unread) == 0 {
			if f.buffer == nil {
				f.buffer = make([]byte, bufferSize)
			}
			n, err := unix.Getdents(fd(f.File), f.buffer)
			switch {
			case errors.Is(err, unix.EINTR):
				continue
			case n == 0 || errors.Is(err, fs.ErrNotExist):
				return entry{}, io.EOF
			case err != nil:
				return entry{}, &fs.PathError{Op: "list", Path: Path(f.File), Err: err}
			}
			f.unread = f.buffer[:n]
		}
		order := binary.NativeEndian
		record := f.unread[:order.Uint16(f.unread[16:])]
		f.unread = f.unread[len(record):]
		if name, _, _ := bytes.Cut(record[nameAt:], []byte{0}); string(name) != "." && string(name) != ".." {
			return entry{order.Uint64(record), int64(order.Uint64(record[8:])), string(name)}, nil
		}
	}
}

// find opens the subfolder that has an ID, or returns nil.
func (f *folder) find(id uint64) *folder {
	for {
		e, err := f.read()
		if err != nil {
			return nil
		}
		if fileID(f.device, e.inode) != id {
			continue
		}
		if found, err := openFolder(f.File, e.name); err == nil && found.id == id {
			return found
		} else if err == nil {
			discard(found.File)
		}
	}
}

// newCursor begins in root, which must stay open until the cursor is closed.
func newCursor(root *os.File) (*cursor, error) {
	c := &cursor{root: root}
	return c, c.enter(root, ".")
}

func (c *cursor) close() {
	for _, f := range c.open {
		discard(f.File)
	}
}

func (c *cursor) current() *folder { return c.open[len(c.open)-1] }

func (c *cursor) atRoot() bool { return len(c.levels) == 1 }

// next returns the next name in the current folder, or io.EOF.
func (c *cursor) next() (string, error) {
	e, err := c.current().read()
	if err == nil {
		c.levels[len(c.levels)-1].offset = e.offset
	}
	return e.name, err
}

// enter goes down into a subfolder of the current one.
func (c *cursor) enter(dir *os.File, name string) error {
	f, err := openFolder(dir, name)
	if err != nil {
		return err
	}
	if len(c.open) == openFolders {
		discard(c.open[0].File)
		f.buffer = c.open[0].buffer
		c.open = slices.Delete(c.open, 0, 1)
	}
	c.open, c.levels = append(c.open, f), append(c.levels, level{id: f.id})
	return nil
}

// leave goes back up, from any folder but the root.
func (c *cursor) leave() error {
	child := c.current()
	defer discard(child.File)
	c.open, c.levels = c.open[:len(c.open)-1], c.levels[:len(c.levels)-1]
	if len(c.open) > 0 {
		return nil
	}
	parent, err := openFolder(child.File, "..")
	if err == nil && parent.id != c.levels[len(c.levels)-1].id {
		discard(parent.File)
		parent = nil
	}
	if parent == nil {
		if parent, err = c.descendAgain(); err != nil {
			return err
		}
	}
	parent.buffer, parent.unread, c.open = child.buffer, nil, append(c.open, parent)
	_, err = unix.Seek(fd(parent.File), c.levels[len(c.levels)-1].offset, io.SeekStart)
	return err
}

// rewind lists the current folder from its start. It opens the folder anew:
// on ext4, one that was first read at its end shows nothing after a seek to 0.
func (c *cursor) rewind() error {
	f := c.current()
	file, err := openEntry(f.File, ".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err == nil {
		discard(f.File)
		f.File, f.unread = file, nil
	}
	return err
}

// descendAgain is for when a folder was moved while the cursor was in it. It follows
// the levels from the root for as far as they are still in place, and drops the rest.
func (c *cursor) descendAgain() (*folder, error) {
	f, err := openFolder(c.root, ".")
	if err != nil {
		return nil, err
	}
	for depth := 1; depth < len(c.levels); depth++ {
		child := f.find(c.levels[depth].id)
		if child == nil {
			c.levels = c.levels[:depth]
			break
		}
		discard(f.File)
		child.buffer, f = f.buffer, child
	}
	return f, nil
}
