package server

import (
	"bufio"
	"compress/gzip"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
)

// A gzipFilter compresses the responses to metrics scrapes. A compressor takes over a megabyte, so it keeps exactly one
// for reuse. A sync.Pool would keep one for each scrape that has overlapped with another.
type gzipFilter struct{ spare atomic.Pointer[compressor] }

type compressor struct {
	in *gzip.Writer
	// out batches gzip's small writes, since each write to a client costs a frame and a system call.
	out *bufio.Writer
}

// wrap compresses a handler's response if the client accepts gzip. An error response, for which the handler calls
// WriteHeader first, is not compressed.
func (f *gzipFilter) wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !slices.Contains(strings.Split(strings.ReplaceAll(r.Header.Get("Accept-Encoding"), " ", ""), ","), "gzip") {
			next.ServeHTTP(w, r)
			return
		}
		reply := &gzipResponse{ResponseWriter: w, filter: f}
		next.ServeHTTP(reply, r)
		if c := reply.compressor; c != nil {
			_, _ = c.in.Close(), c.out.Flush() // They fail only if the client has disconnected.
			c.out.Reset(nil)
			f.spare.Store(c)
		}
	})
}

// A gzipResponse takes a compressor at its first write, so it holds none while the handler collects data.
type gzipResponse struct {
	http.ResponseWriter
	filter     *gzipFilter
	compressor *compressor
	plain      bool
}

func (r *gzipResponse) WriteHeader(code int) {
	r.plain = r.compressor == nil
	r.ResponseWriter.WriteHeader(code)
}

func (r *gzipResponse) Write(text []byte) (int, error) {
	if r.plain {
		return r.ResponseWriter.Write(text)
	}
	if r.compressor == nil {
		r.Header().Set("Content-Encoding", "gzip")
		c := r.filter.spare.Swap(nil)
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
