package server

import (
	"bufio"
	"compress/gzip"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
)

// A packer compresses the replies to scrapes. A compressor takes over a megabyte, so it keeps
// exactly one: a sync.Pool would keep one for each scrape that has overlapped with another.
type packer struct{ spare atomic.Pointer[compressor] }

type compressor struct {
	in *gzip.Writer
	// out joins gzip's small writes, since each write to a client is a frame and a system call.
	out *bufio.Writer
}

// wrap compresses a handler's reply if the client accepts that. One with its own status, an error, stays plain.
func (p *packer) wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !slices.Contains(strings.Split(strings.ReplaceAll(r.Header.Get("Accept-Encoding"), " ", ""), ","), "gzip") {
			next.ServeHTTP(w, r)
			return
		}
		reply := &packedReply{ResponseWriter: w, packer: p}
		next.ServeHTTP(reply, r)
		if c := reply.compressor; c != nil {
			_, _ = c.in.Close(), c.out.Flush() // A client that has left needs no reply.
			c.out.Reset(nil)
			p.spare.Store(c)
		}
	})
}

// A packedReply takes its compressor at its first write, so it has none while it reads or waits.
type packedReply struct {
	http.ResponseWriter
	packer     *packer
	compressor *compressor
	plain      bool
}

func (r *packedReply) WriteHeader(code int) {
	r.plain = r.compressor == nil
	r.ResponseWriter.WriteHeader(code)
}

func (r *packedReply) Write(text []byte) (int, error) {
	if r.plain {
		return r.ResponseWriter.Write(text)
	}
	if r.compressor == nil {
		r.Header().Set("Content-Encoding", "gzip")
		c := r.packer.spare.Swap(nil)
		if c == nil {
			c = &compressor{out: bufio.NewWriterSize(nil, 64<<10)}
			c.in, _ = gzip.NewWriterLevel(nil, gzip.BestSpeed) // It fails only for an unknown level.
		}
		c.out.Reset(r.ResponseWriter)
		c.in.Reset(c.out)
		r.compressor = c
	}
	return r.compressor.in.Write(text)
}
