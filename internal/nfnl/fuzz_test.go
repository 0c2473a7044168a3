package nfnl

import (
	"bytes"
	"testing"

	"golang.org/x/sys/unix"
)

// FuzzAttributes checks that any reply is read within its bounds, and that what is written is read back.
func FuzzAttributes(f *testing.F) {
	f.Add([]byte(Attributes(nil).Text(1, "chain").Nested(2, Attributes(nil).Number(3, 7))))
	f.Add([]byte{0, 0, 1, 0})
	f.Add([]byte{255, 255, 1, 0, 1})
	f.Fuzz(func(t *testing.T, data []byte) {
		data = data[:min(len(data), 1<<15)]
		used := 0
		for _, value := range Attributes(data).All() {
			start := used + unix.NLA_HDRLEN
			if start > len(data) || !bytes.HasPrefix(data[start:], value) {
				t.Fatalf("%x is not what stands at offset %d", []byte(value), start)
			}
			used = (start + len(value) + 3) &^ 3
		}
		written := Attributes(nil).Bytes(1, data).Nested(2, Attributes(nil).Bytes(1, data[:len(data)/2]).Text(3, "end"))
		if !bytes.Equal(written.Find(1), data) || written.Find(2, 3).String() != "end" || written.Find(3) != nil {
			t.Fatalf("%x is not read back", []byte(written))
		}
	})
}
