"""Ordinary text in twenty-four scripts, written by a model, and seeded mixtures of its words."""

import random

SENTENCES = {
    "Latin": "İstanbul'da Ærø café, STRAẞE, naïve żółć; Tiếng Việt rất đẹp. It’s “fine”—isn't it…",
    "Latin capitals": "NÃO HÁ INFORMAÇÃO (FÜR CAFÉS) «INFORMACIÓN» TÜRKİYE'S VIỆT éCole",
    "Cyrillic": "Сегодня идёт дождь, и мой ёжик спит. Їжак у КИЄВІ, ВКонтакте и МегаФон.",
    "Greek": "Ο ΟΔΥΣΣΕΥΣ ταξίδεψε για δέκα χρόνια· πού είναι η Ιθάκη; ἐν ἀρχῇ ἦν ὁ λόγος.",
    "Armenian": "Բարեւ ձեզ, ինչպե՞ս եք։ Երևանը Հայաստանի մայրաքաղաքն է։",
    "Georgian": "გამარჯობა, როგორ ხარ? თბილისი საქართველოს დედაქალაქია.",
    "Hebrew": "שָׁלוֹם עוֹלָם! בית־הספר נמצא בתל אביב, ליד צה״ל.\u200f",
    "Arabic": "مَرْحَبًا بالعالم، كيف حالك؟ أنا في الـــبيت ١٢٣. من می\u200cخواهم آب بنوشم۔",
    "Thaana": "ދިވެހިރާއްޖެއަކީ ރީތި ޤައުމެކެވެ.",
    "Devanagari": "मुझे काम कम है। किताब मेज़ पर है, और लड़की हिन्दी पढ़ती है। दुःख १२३",
    "Bengali": "আমি বাংলায় গান গাই। তোমার নাম কোথায় লেখা? র\u200d্যাব",
    "Gurmukhi": "ਸਤਿ ਸ੍ਰੀ ਅਕਾਲ, ਤੁਸੀਂ ਕਿਵੇਂ ਹੋ? ਪੰਜਾਬੀ ਮੇਰੀ ਭਾਸ਼ਾ ਹੈ।",
    "Gujarati": "કેમ છો? હું ગુજરાતી બોલું છું અને પુસ્તક વાંચું છું.",
    "Tamil": "வணக்கம், நீங்கள் எப்படி இருக்கிறீர்கள்? கொஞ்சம் தமிழ் பேசுவோம்.",
    "Telugu": "నమస్కారం, మీరు ఎలా ఉన్నారు? హైదరాబాద్ పెద్ద నగరం.",
    "Kannada": "ನಮಸ್ಕಾರ, ನೀವು ಹೇಗಿದ್ದೀರಿ? ಬೆಂಗಳೂರು ದೊಡ್ಡ ನಗರ.",
    "Malayalam": "നമസ്കാരം, സുഖമാണോ? അവൻ കൊച്ചിയിൽ താമസിക്കുന്നു.",
    "Sinhala": "ආයුබෝවන්, ඔබට කොහොමද? ශ්\u200dරී ලංකාව ලස්සන රටකි.",
    "Thai": "สวัสดีครับ น้ำเย็นทำให้สดชื่น " + "วันนี้อากาศดีมากเราจึงออกไปเดินเล่นที่สวน" * 4,
    "Khmer": "សួស្តី\u200bពិភពលោក។ ខ្ញុំចូលចិត្តអានសៀវភៅ។",
    "Myanmar": "မင်္ဂလာပါ။ ကျွန်တော် မြန်မာစကား ပြောတတ်ပါတယ်။",
    "Ethiopic": "ሰላም ለዓለም። አዲስ አበባ የኢትዮጵያ ዋና ከተማ ናት።",
    "Han": "我想吃苹果，你呢？（臺灣的天氣很好。）《红楼梦》共１２０回",
    "Kana": "がっこうへ行きます。パソコンとｶﾞｲﾄﾞブック、\u3000「ありがとう」〜",
    "Hangul": "사랑 사람 안녕하세요, 한국어를 읽고 있습니다. ㅋㅋㅋ",
}
OTHERS = "🦙 👩\u200d👩\u200d👧 ❤️ 🇫🇮 x=f(y)[0]; $1,234,567.89 1000000 ½ 25°C m² ™ ﬁne co\xadop I'LL camelCase"
RULES = "--- ----- ======= ...... !!!! **** ____ #### aaaaa"
_GAPS = [" "] * 12 + ["", "  ", "\n", "\n\n", "\r\n", "\t", "\f", "\xa0", " " * 20, "\n" * 40]


def texts(count):
    """Each sentence, then `count` texts of four words, with all kinds of whitespace around them."""
    draw, words = random.Random(0), " ".join([*SENTENCES.values(), OTHERS, RULES]).split(" ")
    mixtures = (
        draw.choice(["", draw.choice(_GAPS)])
        + draw.choice(words)
        + "".join(draw.choice(_GAPS) + word for word in draw.sample(words, 3))
        + draw.choice(["", draw.choice(_GAPS)])
        for _ in range(count)
    )
    return [*SENTENCES.values(), OTHERS, RULES, *mixtures]
