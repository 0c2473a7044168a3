package logs

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

const sample = `2026-01-02T03:04:01.5Z stdout F one
2026-01-02T03:04:02Z stderr P tw
2026-01-02T03:04:03Z stderr F o
not a record
2026-01-02T03:04:04Z stdout F 
2026-01-02T04:04:05.000000001+01:00 stdout F:x  four words here
`

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newLog writes a log at the usual depth and returns its path.
func newLog(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "ns_pod_uid", "app", "0.log")
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(text), 0o640))
	return path
}

func TestOptionsChooseWhatIsRead(t *testing.T) {
	for name, tc := range map[string]struct {
		options Options
		want    string
	}{
		"all":                     {Options{}, "one\ntwo\n\n four words here\n"},
		"no lines":                {Options{TailLines: new(int64(0))}, ""},
		"last line":               {Options{TailLines: new(int64(1))}, " four words here\n"},
		"split line counts once":  {Options{TailLines: new(int64(3))}, "two\n\n four words here\n"},
		"more lines than it has":  {Options{TailLines: new(int64(9))}, "one\ntwo\n\n four words here\n"},
		"since":                   {Options{Since: time.Date(2026, 1, 2, 3, 4, 4, 0, time.UTC)}, "\n four words here\n"},
		"limit":                   {Options{LimitBytes: 5}, "one\nt"},
		"limit ends a follower":   {Options{LimitBytes: 4, Follow: true}, "one\n"},
		"one timestamp to a line": {Options{Timestamps: true, LimitBytes: 70}, "2026-01-02T03:04:01.500000000Z one\n2026-01-02T03:04:02.000000000Z two\n"},
	} {
		t.Run(name, func(t *testing.T) {
			log, err := NewReader(&container{path: newLog(t, sample)}).Open(t.Context(), "c1")
			must(t, err)
			defer log.Close()
			var out strings.Builder
			must(t, log.Copy(t.Context(), &out, tc.options))
			if out.String() != tc.want {
				t.Errorf("got %q, want %q", out.String(), tc.want)
			}
		})
	}
}

func TestATailDoesNotGrowWithItsLog(t *testing.T) {
	const record = "2026-01-02T03:04:05Z stdout F %s\n"
	path := newLog(t, fmt.Sprintf(record+record, "one", "two"))
	log, err := NewReader(&container{path: path}).Open(t.Context(), "c1")
	must(t, err)
	defer log.Close()
	must(t, os.WriteFile(path, fmt.Appendf(nil, record+record+record, "one", "two", "three"), 0o600))
	var out strings.Builder
	must(t, log.Copy(t.Context(), &out, Options{TailLines: new(int64(1))}))
	if out.String() != "two\n" {
		t.Errorf("got %q, want the one line that was last", out.String())
	}
}

func TestTailKeepsTheEnd(t *testing.T) {
	var long strings.Builder
	for i := range 5000 {
		fmt.Fprintf(&long, "2026-01-02T03:04:05Z stdout F %04d\n", i)
	}
	for _, tc := range []struct {
		text            string
		lines, maxBytes int
		begins          string
		size            int
	}{
		{long.String(), 3000, 1 << 20, "2000\n", 15000},
		{long.String(), 80, 7, "8\n4999\n", 7},
		{sample + "2026-01-02T03:04:06Z stdout P prompt>\n", 1, 100, "prompt>", 7},
		{"", 80, 100, "", 0},
	} {
		got, err := Tail(newLog(t, tc.text), tc.lines, tc.maxBytes)
		if err != nil || !strings.HasPrefix(got, tc.begins) || len(got) != tc.size {
			t.Errorf("got %d bytes, %.20q, %v; want %d bytes, %q", len(got), got, err, tc.size, tc.begins)
		}
	}
}

// FuzzDecoding checks that where the input is cut changes nothing, and that a tail is an end of the whole.
func FuzzDecoding(f *testing.F) {
	for size := range uint8(40) {
		f.Add([]byte(sample+strings.Repeat("x", 200)+"\n"+sample+"2026-01"), size)
	}
	f.Fuzz(func(t *testing.T, data []byte, size uint8) {
		var whole, pieces, end bytes.Buffer
		_, _ = (&decoder{out: &whole}).Write(data)
		d := &decoder{out: &pieces}
		for piece := range slices.Chunk(data, int(size)+1) {
			_, _ = d.Write(piece)
		}
		if !bytes.Equal(whole.Bytes(), pieces.Bytes()) {
			t.Fatalf("whole: %q\nin pieces: %q", &whole, &pieces)
		}
		start, _, err := tailOffset(bytes.NewReader(data), int64(len(data)), int64(size))
		must(t, err)
		_, _ = io.Copy(&decoder{out: &end}, bytes.NewReader(data[start:]))
		if !bytes.HasSuffix(whole.Bytes(), end.Bytes()) {
			t.Fatalf("whole: %q\ntail: %q", &whole, &end)
		}
	})
}
