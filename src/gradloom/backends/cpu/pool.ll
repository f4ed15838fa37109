; The thread pool and the replay loop.
;
; A launch is cut into chunks, and each thread's seat gets a consecutive share, so a thread tends to
; meet the data that it left in its cache. A share is one word, `next << 32 | end`. Its owner claims
; from the front and the others from the back, by compare-and-swap. A thread reads the launch only
; after a claim, when the launch cannot end without it, so one that wakes late harms nothing.
;
; The thread that deals a launch out and waits for it is its leader. That is the caller, as thread
; 0, except in a head start: there thread 1 claims whole launches, as it would the chunks of a share.
; `pool.py` lays out the same structures.

%Launch = type { ptr, ptr, i64, i64 }                  ; kernel, arguments, programs, pieces
%Piece = type { ptr, ptr, i64, i64 }                   ; kernel, arguments, first program, last
%Slice = type { i64, i64, ptr, i64 }                   ; failed, with what, launches, how many
%Seat = type {
  i64, [15 x i64],                                     ; share, alone in its cache lines
  i64, ptr, ptr, i64, [12 x i64]                       ; asleep, lock, scratch, most spins
}
%Pool = type {
  ptr, ptr, i64, i64, [12 x i64],                      ; launch, slots, chunks, threads, serial
  i64, [15 x i64],                                     ; chunks done
  i64, i64, ptr, ptr, [12 x i64],                      ; a head start's share, done, launches, slots
  [0 x %Seat]
}

declare i32 @acquire_lock(ptr, i32)
declare void @release_lock(ptr)
declare i32 @yield_thread()
PAUSE_DECLARATION

define internal ptr @seat(ptr %pool, i64 %thread) nounwind {
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %thread
  ret ptr %seat
}

; Waits a moment. Yielding now and then lets processes that share the cores make progress.
define internal void @relax(i64 %spins) nounwind {
  PAUSE_CALL
  %low = and i64 %spins, 63
  %due = icmp eq i64 %low, 63
  br i1 %due, label %yield, label %end
yield:
  call i32 @yield_thread()
  br label %end
end:
  ret void
}

; A chunk of the seat's share, or -1.
define internal i64 @claim(ptr %seat, i1 %owner) nounwind {
entry:
  br label %try
try:
  %share = load atomic i64, ptr %seat acquire, align 8
  %next = lshr i64 %share, 32
  %end = and i64 %share, 4294967295
  %some = icmp ult i64 %next, %end
  br i1 %some, label %swap, label %none
swap:
  %change = select i1 %owner, i64 4294967296, i64 -1
  %rest = add i64 %share, %change
  %outcome = cmpxchg ptr %seat, i64 %share, i64 %rest acq_rel acquire
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %got, label %try
got:
  %back = sub i64 %end, 1
  %chunk = select i1 %owner, i64 %next, i64 %back
  ret i64 %chunk
none:
  ret i64 -1
}

; A thread's scratch starts with a memo, which is -1 at its first chunk of each launch, and then the
; number of that launch.
define internal void @run_chunk(
    ptr %pool, ptr %launch, ptr %slots, i64 %chunk, i64 %chunks, ptr %seat) nounwind {
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  %programs = extractvalue %Launch %fields, 2
  %before = mul i64 %programs, %chunk
  %through = add i64 %before, %programs
  %first = udiv i64 %before, %chunks
  %last = udiv i64 %through, %chunks
  %scratch_at = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %scratch = load ptr, ptr %scratch_at
  %serial_at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 0
  %serial = load i64, ptr %serial_at
  %seen_at = getelementptr i64, ptr %scratch, i64 1
  %seen = load i64, ptr %seen_at
  %memo = load i64, ptr %scratch
  %same = icmp eq i64 %seen, %serial
  %kept = select i1 %same, i64 %memo, i64 -1
  store i64 %kept, ptr %scratch
  store i64 %serial, ptr %seen_at
  call void %kernel(ptr %arguments, ptr %slots, i64 %first, i64 %last, ptr %scratch)
  ret void
}

; A kernel whose programs are pieces of other launches, none of which needs another's results.
; The third word of scratch says whose the memo is.
define void @wave(ptr %pieces, ptr %slots, i64 %first, i64 %last, ptr %scratch) nounwind {
entry:
  %owner_at = getelementptr ptr, ptr %scratch, i64 2
  br label %run
run:
  %number = phi i64 [%first, %entry], [%following, %run]
  %piece_at = getelementptr %Piece, ptr %pieces, i64 %number
  %piece = load %Piece, ptr %piece_at
  %kernel = extractvalue %Piece %piece, 0
  %arguments = extractvalue %Piece %piece, 1
  %start = extractvalue %Piece %piece, 2
  %stop = extractvalue %Piece %piece, 3
  %owner = load ptr, ptr %owner_at
  %memo = load i64, ptr %scratch
  %same = icmp eq ptr %owner, %arguments
  %kept = select i1 %same, i64 %memo, i64 -1
  store i64 %kept, ptr %scratch
  store ptr %arguments, ptr %owner_at
  call void %kernel(ptr %arguments, ptr %slots, i64 %start, i64 %stop, ptr %scratch)
  %following = add i64 %number, 1
  %more = icmp ult i64 %following, %last
  br i1 %more, label %run, label %end
end:
  ret void
}

; Runs this thread's share and then what others have left. A helper tries those 1, 2, 4... seats
; away. The leader tries them all, so the share of one that fell asleep is never left undone.
define internal void @drain(ptr %pool, i64 %thread, i1 %leads) nounwind {
entry:
  %own = call ptr @seat(ptr %pool, i64 %thread)
  %threads_at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load atomic i64, ptr %threads_at monotonic, align 8
  br label %try
try:
  %distance = phi i64 [0, %entry], [%distance, %work], [%further, %move]
  %count = phi i64 [0, %entry], [%more, %work], [%count, %move]
  %around = add i64 %thread, %distance
  %other = urem i64 %around, %threads
  %seat = call ptr @seat(ptr %pool, i64 %other)
  %owner = icmp eq i64 %distance, 0
  %chunk = call i64 @claim(ptr %seat, i1 %owner)
  %got = icmp sge i64 %chunk, 0
  br i1 %got, label %work, label %move
work:
  %launch = load ptr, ptr %pool
  %slots_at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %slots = load ptr, ptr %slots_at
  %chunks_at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %chunks = load i64, ptr %chunks_at
  call void @run_chunk(ptr %pool, ptr %launch, ptr %slots, i64 %chunk, i64 %chunks, ptr %own)
  %more = add i64 %count, 1
  br label %try
move:
  %by_one = or i1 %leads, %owner
  %step = select i1 %by_one, i64 1, i64 %distance
  %further = add i64 %distance, %step
  %others = icmp ult i64 %further, %threads
  br i1 %others, label %try, label %end
end:
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 5
  atomicrmw add ptr %done, i64 %count release
  ret void
}

define void @work(ptr %pool, i64 %thread) nounwind {
entry:
  %seat = call ptr @seat(ptr %pool, i64 %thread)
  %may_lead = icmp eq i64 %thread, 1
  %allowed = getelementptr %Pool, ptr %pool, i64 0, i32 7
  br label %watch
watch:
  %spins = phi i64 [0, %entry], [0, %help], [0, %lead], [%spun, %idle], [0, %sleep]
  %share = load atomic i64, ptr %seat monotonic, align 8
  %next = lshr i64 %share, 32
  %end = and i64 %share, 4294967295
  %some = icmp ult i64 %next, %end
  br i1 %some, label %help, label %free
help:
  call void @drain(ptr %pool, i64 %thread, i1 false)
  br label %watch
free:
  br i1 %may_lead, label %ask, label %idle
ask:
  %number = call i64 @claim(ptr %allowed, i1 true)
  %got = icmp sge i64 %number, 0
  br i1 %got, label %lead, label %idle
lead:
  %launches_at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %launches = load ptr, ptr %launches_at
  %launch = getelementptr %Launch, ptr %launches, i64 %number
  %slots_at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %slots = load ptr, ptr %slots_at
  call void @run_launch(ptr %pool, ptr %launch, ptr %slots, i64 %thread)
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 8
  atomicrmw add ptr %done, i64 1 release
  br label %watch
idle:
  call void @relax(i64 %spins)
  %spun = add i64 %spins, 1
  %patience_at = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %patience = load atomic i64, ptr %patience_at monotonic, align 8
  %patient = icmp ult i64 %spun, %patience
  br i1 %patient, label %watch, label %sleep
sleep:
  %asleep = getelementptr %Seat, ptr %seat, i64 0, i32 2
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %lock_at = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %lock = load ptr, ptr %lock_at
  call i32 @acquire_lock(ptr %lock, i32 1)
  br label %watch
}

; A plain load lets the stores to all seats overlap. A seat has only one waker at a time.
define internal void @wake(ptr %seat) nounwind {
entry:
  %asleep_at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %asleep = load atomic i64, ptr %asleep_at acquire, align 8
  %parked = icmp ne i64 %asleep, 0
  br i1 %parked, label %wake, label %end
wake:
  store atomic i64 0, ptr %asleep_at release, align 8
  %lock_at = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %lock = load ptr, ptr %lock_at
  call void @release_lock(ptr %lock)
  br label %end
end:
  ret void
}

define internal void @share_out(
    ptr %pool, ptr %launch, ptr %slots, i64 %chunks, i64 %threads, i64 %leader) nounwind {
entry:
  store ptr %launch, ptr %pool
  %slots_at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store ptr %slots, ptr %slots_at
  %chunks_at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store i64 %chunks, ptr %chunks_at
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %done_before = load atomic i64, ptr %done monotonic, align 8
  %goal = add i64 %done_before, %chunks
  %enough = icmp ult i64 %chunks, %threads
  %takers = select i1 %enough, i64 %chunks, i64 %threads
  br label %deal
deal:
  %thread = phi i64 [0, %entry], [%following, %deal]
  %start = phi i64 [0, %entry], [%end, %deal]
  %following = add i64 %thread, 1
  %through = mul i64 %following, %chunks
  %end = udiv i64 %through, %takers
  %front = shl i64 %start, 32
  %share = or i64 %front, %end
  %seat = call ptr @seat(ptr %pool, i64 %thread)
  store atomic i64 %share, ptr %seat release, align 8
  call void @wake(ptr %seat)
  %others = icmp ult i64 %following, %takers
  br i1 %others, label %deal, label %join
join:
  call void @drain(ptr %pool, i64 %leader, i1 true)
  br label %check
check:
  %spins = phi i64 [0, %join], [%spun, %wait]
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %goal
  br i1 %all, label %return, label %wait
wait:
  call void @relax(i64 %spins)
  %spun = add i64 %spins, 1
  br label %check
return:
  ret void
}

define internal void @run_launch(ptr %pool, ptr %launch, ptr %slots, i64 %leader) nounwind {
entry:
  %serial_at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 0
  %previous = load i64, ptr %serial_at
  %serial = add i64 %previous, 1
  store i64 %serial, ptr %serial_at
  %threads_at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads_at
  %alone = icmp eq i64 %threads, 1
  %spread = mul i64 %threads, 16
  %most = select i1 %alone, i64 1, i64 %spread
  %pieces_at = getelementptr %Launch, ptr %launch, i64 0, i32 3
  %pieces = load i64, ptr %pieces_at
  %few = icmp ult i64 %pieces, %most
  %chunks = select i1 %few, i64 %pieces, i64 %most
  %small = icmp eq i64 %chunks, 1
  br i1 %small, label %inline, label %parallel
inline:
  %own = call ptr @seat(ptr %pool, i64 %leader)
  call void @run_chunk(ptr %pool, ptr %launch, ptr %slots, i64 0, i64 1, ptr %own)
  ret void
parallel:
  call void @share_out(ptr %pool, ptr %launch, ptr %slots, i64 %chunks, i64 %threads, i64 %leader)
  ret void
}

; Lets the head start run its launches before `end`, which is no less than it was.
define void @allow_head_start(ptr %pool, i64 %end) nounwind {
  %allowed = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %share = load atomic i64, ptr %allowed monotonic, align 8
  %old = and i64 %share, 4294967295
  %more = sub i64 %end, %old
  atomicrmw add ptr %allowed, i64 %more release
  %leader = call ptr @seat(ptr %pool, i64 1)
  call void @wake(ptr %leader)
  ret void
}

; Allows the head start nothing more, and helps with the launch that it is in.
define void @pause_head_start(ptr %pool) nounwind {
entry:
  %allowed = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %share = load atomic i64, ptr %allowed monotonic, align 8
  %end = and i64 %share, 4294967295
  %paused = icmp eq i64 %end, 0
  br i1 %paused, label %return, label %stop
stop:
  %last = atomicrmw and ptr %allowed, i64 -4294967296 acq_rel
  %claimed = lshr i64 %last, 32
  %done_at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  br label %check
check:
  %spins = phi i64 [0, %stop], [%spun, %help]
  %done = load atomic i64, ptr %done_at acquire, align 8
  %all = icmp eq i64 %done, %claimed
  br i1 %all, label %return, label %help
help:
  call void @drain(ptr %pool, i64 0, i1 false)
  call void @relax(i64 %spins)
  %spun = add i64 %spins, 1
  br label %check
return:
  ret void
}

; Runs a slice of at least one launch. Returns the number of the one that failed, or -1.
; `call` holds the pool and then the slots, of which the first is the slice: each argument that
; Python passes would cost as much as a small kernel.
define i64 @replay(ptr %call) nounwind {
entry:
  %pool = load ptr, ptr %call
  call void @pause_head_start(ptr %pool)
  %slots = getelementptr ptr, ptr %call, i64 1
  %status = load ptr, ptr %slots
  %slice = load %Slice, ptr %status
  %launches = extractvalue %Slice %slice, 2
  %count = extractvalue %Slice %slice, 3
  store i64 0, ptr %status
  br label %start
start:
  %number = phi i64 [0, %entry], [%following, %passed]
  %launch = getelementptr %Launch, ptr %launches, i64 %number
  call void @run_launch(ptr %pool, ptr %launch, ptr %slots, i64 0)
  %flag = load i64, ptr %status
  %fine = icmp eq i64 %flag, 0
  br i1 %fine, label %passed, label %failed
passed:
  %following = add i64 %number, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %start, label %end
failed:
  ret i64 %number
end:
  ret i64 -1
}
