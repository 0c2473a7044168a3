package probes

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// The fields of an ExecSyncResponse.
const (
	stdoutField   = 1
	stderrField   = 2
	exitCodeField = 3
)

// truncateReply makes an ExecSync call decode only the first maxOutput bytes of each stream. A container
// controls the reply's size, up to 16 MiB, and the default codec would copy all of it twice.
func truncateReply() grpc.CallOption {
	return grpc.ForceCodecV2(truncatingCodec{encoding.GetCodecV2(protocodec.Name)})
}

type truncatingCodec struct{ encoding.CodecV2 }

func (c truncatingCodec) Unmarshal(data mem.BufferSlice, message any) error {
	reply, ok := message.(*rt.ExecSyncResponse)
	if !ok || data.Len() <= maxOutput {
		return c.CodecV2.Unmarshal(data, message)
	}
	source := data.Reader()
	defer func() { _ = source.Close() }()
	for in := bufio.NewReader(source); ; {
		tag, err := binary.ReadUvarint(in)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			err = readField(in, tag, reply)
		}
		if err != nil {
			return fmt.Errorf("decode the command's result: %w", err)
		}
	}
}

func readField(in *bufio.Reader, tag uint64, reply *rt.ExecSyncResponse) error {
	field, kind := protowire.DecodeTag(tag)
	number, err := binary.ReadUvarint(in)
	switch {
	case err != nil:
		return err
	case kind == protowire.VarintType && field == exitCodeField:
		reply.ExitCode = int32(number)
	case kind == protowire.BytesType && number <= math.MaxInt32:
		head := make([]byte, min(number, maxOutput))
		if _, err := io.ReadFull(in, head); err != nil {
			return err
		}
		switch field {
		case stdoutField:
			reply.Stdout = head
		case stderrField:
			reply.Stderr = head
		}
		_, err = in.Discard(int(number) - len(head))
	case kind != protowire.VarintType:
		err = fmt.Errorf("field %d has wire type %d", field, kind)
	}
	return err
}
