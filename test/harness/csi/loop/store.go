package loop

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
)

// A Store is the folder that the driver's instances and a test share.
type Store string

func (s Store) file(id, kind string) string {
	return filepath.Join(string(s), url.PathEscape(id)+"."+kind)
}

// Image returns the file that holds a volume's bytes.
func (s Store) Image(id string) string { return s.file(id, "img") }

// AttachedTo returns the node to which the controller has published a volume, or "".
func (s Store) AttachedTo(id string) string {
	node, _ := os.Readlink(s.file(id, "attached"))
	return node
}

// Device returns a volume's loop device, or "" if it is staged nowhere.
func (s Store) Device(id string) (string, error) {
	return run("losetup", "--list", "--noheadings", "--output=NAME", "--associated", s.Image(id))
}

// A Call is an entry in a volume's log.
type Call struct {
	Time         time.Time // of its end
	Node, Method string
	Code         codes.Code
	Error        string
}

func (c Call) String() string {
	return fmt.Sprint(c.Time.Format("15:04:05.000"), " ", c.Node, " ", c.Method, " ", c.Code, " ", c.Error)
}

func (s Store) record(id string, call Call) error {
	log, err := os.OpenFile(s.file(id, "log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(log).Encode(call), log.Close())
}

// Calls returns the calls about a volume that have ended, oldest first.
func (s Store) Calls(id string) (calls []Call, err error) {
	text, err := os.ReadFile(s.file(id, "log"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for line := range strings.Lines(string(text)) {
		var call Call
		if strings.HasSuffix(line, "\n") { // or else it is still being written
			err = errors.Join(err, json.Unmarshal([]byte(line), &call))
			calls = append(calls, call)
		}
	}
	return calls, err
}

// A Moment is a point in a call at which it can be held.
type Moment string

// A call that is held Before has no effect if its caller goes away. One held After has had all of it.
const (
	Before Moment = "before"
	After  Moment = "after"
)

// A Hold makes the calls of one method about one volume wait, from Set until Release.
type Hold string

// Hold describes a hold on a method, such as "NodeStageVolume".
func (s Store) Hold(id, method string, at Moment) Hold {
	return Hold(s.file(id, method+"."+string(at)))
}

// Set begins the hold.
func (h Hold) Set() error { return os.WriteFile(string(h), nil, 0o644) }

// Reached reports whether a call has come to the hold.
func (h Hold) Reached() bool { return exists(string(h) + ".reached") }

// Release ends the hold.
func (h Hold) Release() error { return errors.Join(remove(string(h)), remove(string(h)+".reached")) }

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// run takes no context: like a real driver's work, it goes on when the caller has gone.
func run(command ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", strings.Join(command, " "), err, stderr.String())
	}
	return strings.TrimSpace(string(out)), nil
}
