//go:build ignore

// The socket hooks. connect() to a frontend goes to one of its backends instead,
// and getpeername() shows the frontend. Whatever they leave alone meets nftables.
//
// A change to any map's layout needs a new mapsFolder in pins.go.

#include <linux/bpf.h>
#include <linux/in.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define PROCEED 1

// An IPv4 address is kept in its IPv6-mapped form. All is in network byte order.
struct endpoint {
	__u32 ip[4];
	__u16 port;
	__u16 zero;
};

// A list of backends never changes, and its ID is not used again.
struct list {
	__u64 id;
	__u64 length;
};

struct slot {
	__u64 list;
	__u64 index;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 16);
	__type(key, struct endpoint);
	__type(value, struct list);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
} frontends SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 18);
	__type(key, struct slot);
	__type(value, struct endpoint);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
} backends SEC(".maps");

// The frontend that a socket asked for. It goes with the socket.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct endpoint);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
} dialled SEC(".maps");

// The cookies of network namespaces that have opted out. The kernel never uses a
// cookie again, so those of dead pods can be left to age out.
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 1 << 14);
	__type(key, __u64);
	__type(value, __u8);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
} exempt SEC(".maps");

// If not zero, the cookie of the only network namespace to serve.
volatile const __u64 only_namespace;

static __always_inline int is_served(struct bpf_sock_addr *ctx)
{
	__u64 cookie = bpf_get_netns_cookie(ctx);

	return (!only_namespace || cookie == only_namespace) && !bpf_map_lookup_elem(&exempt, &cookie);
}

static __always_inline int pick(const struct endpoint *frontend, struct endpoint *backend)
{
	struct list *list = bpf_map_lookup_elem(&frontends, frontend);
	if (!list)
		return 0;

	struct slot slot = { .list = list->id, .index = bpf_get_prandom_u32() % (__u32)list->length };
	struct endpoint *found = bpf_map_lookup_elem(&backends, &slot);
	if (!found)
		return 0;
	*backend = *found;

	// The kernel reuses a deleted entry's memory at once, so the copy is
	// sound only if the list is still the frontend's.
	list = bpf_map_lookup_elem(&frontends, frontend);
	return list && list->id == slot.list;
}

static __always_inline int translate(struct bpf_sock_addr *ctx, struct endpoint *frontend, struct endpoint *backend)
{
	if (ctx->protocol != IPPROTO_TCP)
		return 0;
	if (!pick(frontend, backend) || !is_served(ctx)) {
		// A socket whose connect() failed can be used again.
		bpf_sk_storage_delete(&dialled, ctx->sk);
		return 0;
	}

	struct endpoint *record = bpf_sk_storage_get(&dialled, ctx->sk, 0, BPF_SK_STORAGE_GET_F_CREATE);
	if (!record)
		return 0;
	*record = *frontend;
	return 1;
}

static __always_inline void write4(struct bpf_sock_addr *ctx, const struct endpoint *to)
{
	ctx->user_ip4 = to->ip[3];
	ctx->user_port = to->port;
}

static __always_inline void write6(struct bpf_sock_addr *ctx, const struct endpoint *to)
{
	ctx->user_ip6[0] = to->ip[0];
	ctx->user_ip6[1] = to->ip[1];
	ctx->user_ip6[2] = to->ip[2];
	ctx->user_ip6[3] = to->ip[3];
	ctx->user_port = to->port;
}

SEC("cgroup/connect4")
int keelson_connect4(struct bpf_sock_addr *ctx)
{
	struct endpoint backend, frontend = {
		.ip = { 0, 0, bpf_htonl(0xffff), ctx->user_ip4 },
		.port = ctx->user_port,
	};

	if (translate(ctx, &frontend, &backend))
		write4(ctx, &backend);
	return PROCEED;
}

SEC("cgroup/connect6")
int keelson_connect6(struct bpf_sock_addr *ctx)
{
	struct endpoint backend, frontend = {
		.ip = { ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3] },
		.port = ctx->user_port,
	};

	if (translate(ctx, &frontend, &backend))
		write6(ctx, &backend);
	return PROCEED;
}

SEC("cgroup/getpeername4")
int keelson_peer4(struct bpf_sock_addr *ctx)
{
	struct endpoint *frontend = bpf_sk_storage_get(&dialled, ctx->sk, 0, 0);

	if (frontend)
		write4(ctx, frontend);
	return PROCEED;
}

SEC("cgroup/getpeername6")
int keelson_peer6(struct bpf_sock_addr *ctx)
{
	struct endpoint *frontend = bpf_sk_storage_get(&dialled, ctx->sk, 0, 0);

	if (frontend)
		write6(ctx, frontend);
	return PROCEED;
}
