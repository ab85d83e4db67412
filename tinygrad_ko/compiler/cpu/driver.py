"""The native code that walks a program's tables and shares its tasks among threads.

All tables are arrays of 64-bit words:

- a *header*: stages, number of stages, base addresses, number of arrays passed, alarm, pool, and
  the stage to start from;
- a *stage*: tasks, threads, calls of each task, calls of the last task. Without tasks, it has a
  kind instead of threads: 0 returns to Python, 1 begins a loop and 2 repeats one;
- a *loop*: first stage of the body, first stage after it, number of the counter among the bases,
  most steps, number of the condition's base or 0, number of windows, then for each window its
  base's number, the base that it lies in, its offset, its step and a mask for the counter;
- a *call*: function, count, number of pointers, then for each pointer its base's number, its
  offset, its step per task and its step per thread. A zero ends the list;
- the *pool*: one 128-byte line each for [in use, acquire, release, yield], [tasks done], then for
  each thread [tasks left, stage, base addresses, asleep, lock, its number, the pool].

"Tasks left" packs the next task, the end and the number of threads into one word. A thread takes
from the front of its own range and from the back of the others', so each keeps to the same rows
from stage to stage, and nobody waits for a thread that has not begun.

Two shorthands extend LLVM's syntax here: `i64 %t[3]` loads a table's word, `&%t[3]` points to it.
"""

from __future__ import annotations

import re

from tinygrad_ko.compiler.target import Target

LINE_WORDS = 16
MOST_POINTERS = 512
_SPINS_BEFORE_SLEEP, _SPINS_BEFORE_YIELD = 20_000, 2_000

_SOURCE = """
declare void @llvm.x86.sse2.pause()
declare void @llvm.aarch64.hint(i32)
declare i64 @llvm.readcyclecounter()
declare i64 @llvm.read_volatile_register.i64(metadata)

define internal void @run_task(ptr %stage, ptr %bases, i64 %task, i64 %thread) noinline nounwind {
entry:
  %arguments = alloca [{MOST_POINTERS} x ptr]
  %tasks = i64 %stage[0]
  %following = add i64 %task, 1
  %is_last = icmp eq i64 %following, %tasks
  %list = select i1 %is_last, i64 3, i64 2
  %first = ptr %stage[%list]
  br label %next
next:
  %call = phi ptr [%first, %entry], [%after, %invoke]
  %function = ptr %call[0]
  %ended = icmp eq ptr %function, null
  br i1 %ended, label %done, label %prepare
prepare:
  %pointers = i64 %call[2]
  %records = &%call[3]
  br label %argument
argument:
  %i = phi i64 [0, %prepare], [%i.next, %argument]
  %record = phi ptr [%records, %prepare], [%after, %argument]
  %slot = i64 %record[0]
  %base = i64 %bases[%slot]
  %offset = i64 %record[1]
  %per_task = i64 %record[2]
  %per_thread = i64 %record[3]
  %by_task = mul i64 %per_task, %task
  %by_thread = mul i64 %per_thread, %thread
  %start = add i64 %base, %offset
  %shift = add i64 %by_task, %by_thread
  %address = add i64 %start, %shift
  %place = &%arguments[%i]
  store i64 %address, ptr %place
  %after = &%record[4]
  %i.next = add i64 %i, 1
  %filled = icmp eq i64 %i.next, %pointers
  br i1 %filled, label %invoke, label %argument
invoke:
  %count = i64 %call[1]
  call void %function(ptr %arguments, i64 %count)
  br label %next
done:
  ret void
}

; Runs the tasks of `owner` until none is left. Returns how many that was.
define internal i64 @drain(ptr %pool, i64 %owner, i64 %me) nounwind {
entry:
  %line = getelementptr [16 x i64], ptr %pool, i64 %owner, i64 32
  %own = icmp eq i64 %owner, %me
  %change = select i1 %own, i64 1, i64 -16777216
  br label %look
look:
  %ran = phi i64 [0, %entry], [%ran, %claim], [%ran.next, %run]
  %left = load atomic i64, ptr %line monotonic, align 8
  %front = and i64 %left, 16777215
  %upper = lshr i64 %left, 24
  %end = and i64 %upper, 16777215
  %threads = lshr i64 %left, 48
  %any = icmp ult i64 %front, %end
  %invited = icmp ult i64 %me, %threads
  %go = and i1 %any, %invited
  br i1 %go, label %claim, label %done
claim:
  %fewer = add i64 %left, %change
  %exchange = cmpxchg ptr %line, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue {i64, i1} %exchange, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %end, 1
  %task = select i1 %own, i64 %front, i64 %back
  %stage = ptr %line[1]
  %bases = ptr %line[2]
  call void @run_task(ptr %stage, ptr %bases, i64 %task, i64 %me)
  %ran.next = add i64 %ran, 1
  br label %look
done:
  ret i64 %ran
}

; Runs this thread's tasks, then what the others have left, and reports them as done.
define internal void @take_part(ptr %pool, i64 %me, i64 %threads) nounwind {
entry:
  %finished = &%pool[16]
  br label %next
next:
  %turn = phi i64 [0, %entry], [%turn.next, %continue]
  %place = add i64 %me, %turn
  %owner = urem i64 %place, %threads
  %ran = call i64 @drain(ptr %pool, i64 %owner, i64 %me)
  %none = icmp eq i64 %ran, 0
  br i1 %none, label %continue, label %report
report:
  atomicrmw add ptr %finished, i64 %ran release
  br label %continue
continue:
  %turn.next = add i64 %turn, 1
  %all = icmp eq i64 %turn.next, %threads
  br i1 %all, label %done, label %next
done:
  ret void
}

define void @work(ptr %line) nounwind {
entry:
  %me = i64 %line[5]
  %pool = ptr %line[6]
  %acquire = ptr %pool[1]
  %lock = ptr %line[4]
  %asleep = &%line[3]
  br label %look
look:
  %spins = phi i64 [0, %entry], [0, %busy], [0, %sleep], [%more, %linger], [%more, %yield]
  %left = load atomic i64, ptr %line monotonic, align 8
  %front = and i64 %left, 16777215
  %upper = lshr i64 %left, 24
  %end = and i64 %upper, 16777215
  %any = icmp ult i64 %front, %end
  br i1 %any, label %busy, label %idle
busy:
  %threads = lshr i64 %left, 48
  call void @take_part(ptr %pool, i64 %me, i64 %threads)
  br label %look
idle:
  {PAUSE}
  %more = add i64 %spins, 1
  %tired = icmp ugt i64 %spins, {SPINS_BEFORE_SLEEP}
  br i1 %tired, label %sleep, label %linger
linger:  ; now and then, another library's threads get the core
  %turn = and i64 %more, 255
  %polite = icmp eq i64 %turn, 0
  br i1 %polite, label %yield, label %look
yield:
  %give_way = ptr %pool[3]
  call i32 %give_way()
  br label %look
sleep:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 %acquire(ptr %lock, i32 1)
  br label %look
}

define internal void @share(ptr %pool, ptr %stage, ptr %bases) nounwind {
entry:
  %tasks = i64 %stage[0]
  %threads = i64 %stage[1]
  %tag = shl i64 %threads, 48
  %finished = &%pool[16]
  store atomic i64 0, ptr %finished monotonic, align 8
  br label %offer
offer:
  %above = phi i64 [%threads, %entry], [%thread, %offered]
  %thread = sub i64 %above, 1
  %low = mul i64 %tasks, %thread
  %high = mul i64 %tasks, %above
  %front = udiv i64 %low, %threads
  %end = udiv i64 %high, %threads
  %line = getelementptr [16 x i64], ptr %pool, i64 %thread, i64 32
  %stage.place = &%line[1]
  %bases.place = &%line[2]
  store ptr %stage, ptr %stage.place
  store ptr %bases, ptr %bases.place
  %upper = shl i64 %end, 24
  %range = or i64 %upper, %front
  %left = or i64 %range, %tag
  store atomic i64 %left, ptr %line release, align 8
  %asleep = &%line[3]
  %state = load atomic i64, ptr %asleep monotonic, align 8
  %awake = icmp eq i64 %state, 0
  br i1 %awake, label %offered, label %wake
wake:
  store atomic i64 0, ptr %asleep monotonic, align 8
  %release = ptr %pool[2]
  %lock = ptr %line[4]
  call void %release(ptr %lock)
  br label %offered
offered:
  %mine = icmp eq i64 %thread, 0
  br i1 %mine, label %help, label %offer
help:
  call void @take_part(ptr %pool, i64 0, i64 %threads)
  br label %wait
wait:
  %spins = phi i64 [0, %help], [%spins.next, %spin], [%spins, %yield]
  %count = load atomic i64, ptr %finished acquire, align 8
  %all = icmp eq i64 %count, %tasks
  br i1 %all, label %done, label %spin
spin:
  {PAUSE}
  %spins.next = add i64 %spins, 1
  %long = icmp ugt i64 %spins, {SPINS_BEFORE_YIELD}
  br i1 %long, label %yield, label %wait
yield:
  %give_way = ptr %pool[3]
  call i32 %give_way()
  br label %wait
done:
  ret void
}

define internal void @run_stage(ptr %pool, ptr %stage, ptr %bases) nounwind {
entry:
  %tasks = i64 %stage[0]
  %threads = i64 %stage[1]
  %several = icmp ugt i64 %threads, 1
  br i1 %several, label %reserve, label %alone
reserve:
  %exchange = cmpxchg ptr %pool, i64 0, i64 1 acquire monotonic
  %free = extractvalue {i64, i1} %exchange, 1
  br i1 %free, label %together, label %alone
together:
  call void @share(ptr %pool, ptr %stage, ptr %bases)
  store atomic i64 0, ptr %pool release, align 8
  ret void
alone:
  %task = phi i64 [0, %entry], [0, %reserve], [%task.next, %alone]
  call void @run_task(ptr %stage, ptr %bases, i64 %task, i64 0)
  %task.next = add i64 %task, 1
  %all = icmp eq i64 %task.next, %tasks
  br i1 %all, label %done, label %alone
done:
  ret void
}

; Moves the windows of a loop to its first or its next step. Returns the stage to go on with.
define internal i64 @advance(ptr %loop, ptr %bases, i1 %begins, ptr %alarm) nounwind {
entry:
  %counter.number = i64 %loop[2]
  %counter = &%bases[%counter.number]
  %before = load i64, ptr %counter
  %following = add i64 %before, 1
  %steps = select i1 %begins, i64 0, i64 %following
  store i64 %steps, ptr %counter
  %windows = i64 %loop[5]
  %first = &%loop[6]
  br label %next
next:
  %i = phi i64 [0, %entry], [%i.next, %move]
  %window = phi ptr [%first, %entry], [%after, %move]
  %moved = icmp eq i64 %i, %windows
  br i1 %moved, label %count, label %move
move:
  %number = i64 %window[0]
  %whole = i64 %window[1]
  %base = i64 %bases[%whole]
  %offset = i64 %window[2]
  %step = i64 %window[3]
  %mask = i64 %window[4]
  %turns = and i64 %steps, %mask
  %shift = mul i64 %turns, %step
  %start = add i64 %base, %offset
  %address = add i64 %start, %shift
  %place = &%bases[%number]
  store i64 %address, ptr %place
  %after = &%window[5]
  %i.next = add i64 %i, 1
  br label %next
count:
  %most = i64 %loop[3]
  %within = icmp slt i64 %steps, %most
  %raised = load i8, ptr %alarm
  %calm = icmp eq i8 %raised, 0
  %may = and i1 %within, %calm
  br i1 %may, label %look, label %leave
look:
  %condition.number = i64 %loop[4]
  %always = icmp eq i64 %condition.number, 0
  br i1 %always, label %again, label %test
test:
  %condition = ptr %bases[%condition.number]
  %byte = load i8, ptr %condition
  %holds = icmp ne i8 %byte, 0
  br i1 %holds, label %again, label %leave
again:
  %body = i64 %loop[0]
  ret i64 %body
leave:
  %rest = i64 %loop[1]
  ret i64 %rest
}

; `call` is a Python tuple of ndarrays: the header, then the inputs and the outputs.
; Returns 0 at the end, 1 after an alarm, or 2 plus the number of a stage that Python must run.
define i32 @run(ptr %call) nounwind {
entry:
  %items = getelementptr i8, ptr %call, i64 {TUPLE_ITEMS}
  %header.array = ptr %items[0]
  %header = ptr %header.array[{ARRAY_DATA}]
  %stages = ptr %header[0]
  %stage_count = i64 %header[1]
  %bases = ptr %header[2]
  %arrays = i64 %header[3]
  %alarm = ptr %header[4]
  %pool = ptr %header[5]
  %start.place = &%header[6]
  %start = load i64, ptr %start.place
  store i64 0, ptr %start.place
  store i8 0, ptr %alarm
  br label %next_array
next_array:
  %i = phi i64 [0, %entry], [%i.next, %bind]
  %bound = icmp eq i64 %i, %arrays
  br i1 %bound, label %next_stage, label %bind
bind:
  %i.next = add i64 %i, 1
  %array = ptr %items[%i.next]
  %data = ptr %array[{ARRAY_DATA}]
  %place = &%bases[%i]
  store ptr %data, ptr %place
  br label %next_array
next_stage:
  %s = phi i64 [%start, %next_array], [%s.next, %work], [%target, %jump]
  %ended = icmp eq i64 %s, %stage_count
  br i1 %ended, label %done, label %step
step:
  %stage = getelementptr [4 x i64], ptr %stages, i64 %s
  %tasks = i64 %stage[0]
  %has_tasks = icmp ne i64 %tasks, 0
  br i1 %has_tasks, label %work, label %control
work:
  call void @run_stage(ptr %pool, ptr %stage, ptr %bases)
  %s.next = add i64 %s, 1
  br label %next_stage
control:
  %kind = i64 %stage[1]
  %is_loop = icmp ne i64 %kind, 0
  br i1 %is_loop, label %jump, label %interrupt
jump:
  %loop = ptr %stage[2]
  %begins = icmp eq i64 %kind, 1
  %target = call i64 @advance(ptr %loop, ptr %bases, i1 %begins, ptr %alarm)
  br label %next_stage
interrupt:
  %so_far = load i8, ptr %alarm
  %calm = icmp eq i8 %so_far, 0
  %short = trunc i64 %s to i32
  %code = add i32 %short, 2
  %reason = select i1 %calm, i32 %code, i32 1
  ret i32 %reason
done:
  %raised = load i8, ptr %alarm
  %status = zext i8 %raised to i32
  ret i32 %status
}

; A kernel for profiles: adds the time since the last tick to a total.
define void @tick(ptr %arguments, i64 %count) nounwind {
  %last = ptr %arguments[0]
  %total = ptr %arguments[1]
  %now = {CLOCK}
  %then = load i64, ptr %last
  %passed = sub i64 %now, %then
  %before = load i64, ptr %total
  %sum = add i64 %before, %passed
  store i64 %sum, ptr %total
  store i64 %now, ptr %last
  ret void
}
"""


def driver_source(target: Target) -> str:
    if target.is_arm:
        pause = "call void @llvm.aarch64.hint(i32 1)"
        clock = 'call i64 @llvm.read_volatile_register.i64(metadata !{!"cntvct_el0"})'
    else:
        pause, clock = "call void @llvm.x86.sse2.pause()", "call i64 @llvm.readcyclecounter()"
    fields = {
        "PAUSE": pause,
        "CLOCK": clock,
        "MOST_POINTERS": MOST_POINTERS,
        "SPINS_BEFORE_SLEEP": _SPINS_BEFORE_SLEEP,
        "SPINS_BEFORE_YIELD": _SPINS_BEFORE_YIELD,
        "TUPLE_ITEMS": tuple.__basicsize__,
        "ARRAY_DATA": object.__basicsize__ // 8,  # the first field of an ndarray, by NumPy's ABI
    }
    source = _SOURCE
    for name, value in fields.items():
        source = source.replace(f"{{{name}}}", str(value))
    source = re.sub(r"= &(\S+)\[(\S+)\]", r"= getelementptr i64, ptr \1, i64 \2", source)
    read = r"\1.at = getelementptr i64, ptr \3, i64 \4\n\1 = load \2, ptr \1.at"
    return re.sub(r"(\S+) = (i64|ptr) (\S+)\[(\S+)\]", read, source)
