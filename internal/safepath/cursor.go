package safepath

import (
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// maxOpenDirs is how many directories a cursor keeps open, including the root and the current one.
const maxOpenDirs = 7

// A cursor is a position in a directory tree that a pod may be changing. It holds a fixed number
// of file descriptors and 16 bytes for each level, but no path.
//
// It returns to a directory that it has closed by descending again from an open ancestor, so
// nothing that a pod moves can lead it above the root. ".." could, and on a bind mount each lookup
// of ".." also takes time in proportion to the depth.
type cursor struct {
	// positions has, for each directory from the root to the current one, the entry that next returned last.
	positions []direntPos
	// open is the subset of those directories that is open, in the same order.
	open []*dirReader
	// spare is the buffer of the directory that was closed last.
	spare []byte
}

func (c *cursor) close() {
	for _, f := range c.open {
		discard(f.File)
	}
}

func (c *cursor) current() *dirReader { return c.open[len(c.open)-1] }

func (c *cursor) atRoot() bool { return len(c.positions) == 1 }

// next returns the next name in the current directory, or io.EOF.
func (c *cursor) next() (name string, err error) {
	f := c.current()
	if c.positions[f.depth], err = f.peek(); err != nil {
		return "", err
	}
	f.take()
	return f.taken, nil
}

// enter goes down into the directory that next returned, or the root of a new cursor. It opens it as name in dir.
func (c *cursor) enter(dir *os.File, name string) error {
	file, err := openDir(dir, name)
	if err == nil {
		c.positions = append(c.positions, direntPos{})
		c.push(file, len(c.positions)-1)
	}
	return err
}

// leave goes up to the parent, and must not be called at the root. If an ancestor has been moved
// or removed, it goes up to that ancestor's parent.
func (c *cursor) leave() error {
	c.drop(len(c.open) - 1)
	c.positions = c.positions[:len(c.positions)-1]
	for f := c.current(); f.depth < len(c.positions)-1; {
		file, err := openDir(f.File, f.taken)
		found := err == nil
		if found {
			f = c.push(file, f.depth+1)
			found, err = f.resume(c.positions[f.depth])
		}
		if !found {
			c.positions = c.positions[:f.depth+1]
		}
		if err != nil && !isReplaced(err) {
			return err
		}
	}
	return nil
}

// isReplaced recognises the errors for a directory that is gone, or has a file, a symlink or a mount in its place.
func isReplaced(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.EXDEV)
}

// push adds an open directory. Above maxOpenDirs it closes the one that leaves the smallest gap
// relative to its distance from the deepest level. So the open ones are dense near that level and
// sparse far from it, and in a tree that is 10,000 deep each directory is opened about ten times.
func (c *cursor) push(file *os.File, depth int) *dirReader {
	f := &dirReader{File: file, depth: depth}
	if c.open = append(c.open, f); len(c.open) > maxOpenDirs {
		cost := func(i int) float64 {
			return float64(c.open[i+1].depth-c.open[i-1].depth) / float64(len(c.positions)-c.open[i].depth)
		}
		cheapest := 1
		for i := 2; i < maxOpenDirs; i++ {
			if cost(i) < cost(cheapest) {
				cheapest = i
			}
		}
		c.drop(cheapest)
	}
	if f.buffer, c.spare = c.spare, nil; f.buffer == nil {
		f.buffer = make([]byte, bufferSize)
	}
	return f
}

func (c *cursor) drop(i int) {
	discard(c.open[i].File)
	c.spare = c.open[i].buffer
	c.open = slices.Delete(c.open, i, i+1)
}
